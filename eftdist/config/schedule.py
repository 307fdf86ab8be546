"""The learning rate of each step."""

import math

from eftdist.config.settings import Settings

FLOOR = 0.1  # of the peak, at the last step
WSD_DECAY = 0.2  # of the steps after the warm-up


def learning_rate(settings: Settings, step: int) -> float:
    """Steps count from 1, and the first one moves the weights."""
    if step <= settings.warmup:
        return settings.lr * step / settings.warmup
    done = (step - settings.warmup) / (settings.steps - settings.warmup)
    height = {
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min(1.0, (1 - done) / WSD_DECAY),
        "constant": 1.0,
    }[settings.schedule]
    return settings.lr * (FLOOR + (1 - FLOOR) * height)
