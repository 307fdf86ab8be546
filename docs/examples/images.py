"""A plain loop on images, with batch norm. The four lines that end in `# eftdist` are all that it changes.

Every friend runs: python images.py INVITE
"""

import argparse
import json

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

from eftdist.exchange import LocalSteps  # eftdist

BATCH_SIZE, LR = 16, 2e-3


def digits() -> tuple[Tensor, Tensor]:
    """Returns 1,797 images of 8 × 8 pixels, and their labels (Alpaydin and Kaynak, 1998)."""
    data = load_digits()
    return torch.tensor(data.images, dtype=torch.float32)[:, None] / 16, torch.tensor(data.target)


def with_noise(images: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    chosen = torch.randint(len(images), (count,))
    return images[chosen] + 0.4 * torch.randn(count, 1, 8, 8), labels[chosen]


def make_model(width: int = 32) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()),
        *(nn.Conv2d(width, 2 * width, 3, stride=2, padding=1), nn.BatchNorm2d(2 * width), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * width, 10)),
    )


@torch.no_grad()
def loss_on_fresh_noise(model: nn.Module) -> float:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        images, labels = with_noise(*digits(), 8192)
    return F.cross_entropy(model.eval()(images), labels).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("invite")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--out", default="digits.pt")
    args = parser.parse_args()
    torch.seed()  # so that each friend draws other images
    data, model, own_steps = digits(), make_model(), 0

    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), LR)
    optimizer = LocalSteps(optimizer, invite=args.invite, steps=args.steps)  # eftdist
    while not optimizer.done:  # eftdist
        optimizer.param_groups[0]["lr"] = LR * (1 - optimizer.progress)  # eftdist
        images, labels = with_noise(*data, BATCH_SIZE)
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        own_steps += 1

    torch.save(model.state_dict(), args.out)
    print(json.dumps({"loss": loss_on_fresh_noise(model), "own_steps": own_steps}))


if __name__ == "__main__":
    main()
