"""The engines by name. Whatever differs between them, ask the class."""

from eftdist.config.settings import Settings
from eftdist.engines.base import Engine
from eftdist.engines.sharded import ShardedEngine
from eftdist.engines.zero import ZeroEngine

ENGINES: dict[str, type[Engine]] = {"accelerate": ShardedEngine, "deepspeed": ZeroEngine}


def engine_class(settings: Settings) -> type[Engine]:
    return ENGINES[settings.engine]
