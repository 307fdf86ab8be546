"""Other ways to spend `local`'s bytes, on four simulated nodes. All arms upload as much, and answers come a turn late.

Each arm keeps `modern`'s rates and `local`'s outer rate, so none is tuned. One box has 64 rows, and a node has 32.
"""

from statistics import mean

import torch
from torch import Tensor

from benchmarks.common import arguments, show, show_losses
from benchmarks.nodes.replicas import Replicas
from benchmarks.nodes.simulated import NODE_ROWS, Simulations, Size
from eftdist.parallel.codec import BLOCK, decode_sum, encode
from eftdist.rounds.arithmetic import outer_lr_for

NODES, STEPS_A_TURN = 4, 2
_LEVELS = (0.4528, 1.510)  # the two-bit quantizer with the least error on normal values (Max, 1960)


def two_bits(x: Tensor) -> Tensor:
    """Quantizes each column of [..., rows, rank]."""
    size = x.square().mean(-2, keepdim=True).sqrt()
    return x.sign() * size * torch.where(x.abs() > mean(_LEVELS) * size, _LEVELS[1], _LEVELS[0])


class Nodes:
    """Every `STEPS_A_TURN` steps, the next quarter of the model goes out as signs."""

    steps_a_turn = STEPS_A_TURN

    def __init__(self, replicas: Replicas) -> None:
        self.replicas, self.weights, self.real = replicas, replicas.weights, replicas.flat.real
        self.shared, self.under_way = self.weights[0].clone(), torch.zeros_like(self.weights)
        self.lr, self.turn = outer_lr_for([1 / NODES] * NODES), 0
        self._answers: dict[int, list[Tensor]] = {}  # by the step at which they arrive
        self.order = list(torch.arange(len(self.shared)).chunk(4))

    def drift(self) -> Tensor:
        return self.weights - self.shared - self.under_way

    def send(self, step: int, messages: Tensor) -> None:
        self.under_way += messages
        self._answers.setdefault(step + self.steps_a_turn, []).append(messages)

    def send_signs(self, step: int, blocks: Tensor) -> None:
        drift, real, messages = self.drift()[:, blocks], self.real[blocks].repeat(NODES), torch.zeros_like(self.weights)
        messages[:, blocks] = decode_sum([encode(drift.view(-1, BLOCK), real)], real).view_as(drift)
        self.send(step, messages)

    def receive(self, step: int) -> None:
        for messages in self._answers.pop(step, []):
            move = self.lr * messages.mean(0)
            self.shared += move
            self.weights += move - messages
            self.under_way -= messages

    def sync(self, step: int) -> None:
        self.receive(step)
        if step % self.steps_a_turn == 0:
            self.send_signs(step, self.order[self.turn % len(self.order)])
            self.turn += 1
        self.send_extra(step)
        if step == self.replicas.settings.steps:  # the closing rounds hand in all that is left
            self.shared = self.weights.mean(0)

    def send_extra(self, step: int) -> None:
        """Sends whatever an arm has besides its turns."""


class LowRank(Nodes):
    """Rounds are half as long again. The bytes that this saves carry each hidden matrix's four largest directions of
    drift, in two bits, every second step."""

    steps_a_turn = 3

    def send_extra(self, step: int) -> None:
        if step % STEPS_A_TURN:
            return
        drift, messages = self.drift(), torch.zeros_like(self.weights)
        for group in self.replicas.groups:
            if group.rule.matrix:
                u, sizes, v = torch.linalg.svd(drift[:, group.blocks].view(-1, *group.shape), full_matrices=False)
                low_rank = two_bits(u[..., :4]) * sizes[..., None, :4] @ two_bits(v.mT[..., :4]).mT
                messages[:, group.blocks] = low_rank.view(NODES, -1, BLOCK)
        self.under_way += messages
        self._answers.setdefault(step + STEPS_A_TURN, []).append(messages)


class MatricesTwice(Nodes):
    """The hidden matrices take two turns for each that the embedding and the head take."""

    def __init__(self, replicas: Replicas) -> None:
        super().__init__(replicas)
        matrices, rest = (
            torch.cat([group.blocks for group in replicas.groups if group.rule.matrix == kind]).sort().values.chunk(2)
            for kind in (True, False)
        )
        self.order = [*matrices, rest[0], *matrices, rest[1]]


ARMS: dict[str, type[Nodes]] = {
    "every fragment as often": Nodes,
    "low-rank messages between longer rounds": LowRank,
    "matrices twice as often as the rest": MatricesTwice,
}


def main() -> None:
    args = arguments(__doc__, steps=0).parse_args()
    simulations, size, rows = Simulations(args), Size(64, 2), [NODE_ROWS] * NODES
    for name, arm in ARMS.items():
        simulations.add(size, name, rows, arm)
    simulations.train()
    table = [[x, show_losses(simulations.losses(size, x)), f"{simulations.gain(size, x, rows):.2f}"] for x in ARMS]
    show(args.out / "bytes_spent.json", ["arm", "validation loss by seed", "four nodes are worth"], table)


if __name__ == "__main__":
    main()
