"""Other ways to spend `local`'s bytes, on four simulated nodes. All arms upload as much, and answers come a turn late.

Each arm keeps `modern`'s rates and `local`'s outer rate, so none is tuned. One box has 64 rows, and a node has 32.
"""

import json
from collections.abc import Callable
from functools import partial
from statistics import mean

import torch
from torch import Tensor

from benchmarks.common import MODERN, Values, arguments, cost_on_line, job_of, shape, show, show_losses, small_run
from benchmarks.nodes.replicas import Replicas
from eftdist.parallel.codec import BLOCK, decode_sum, encode
from eftdist.rounds.arithmetic import outer_lr_for

NODES, NODE_ROWS, BOX_ROWS, STEPS_A_TURN, SHORTER = 4, 32, 64, 2, 0.6
SEEDS = (0, 1)
_LEVELS = (0.4528, 1.510)  # the two-bit quantizer with the least error on normal values (Max, 1960)


def two_bits(x: Tensor) -> Tensor:
    """Quantizes each column of [..., rows, rank]."""
    size = x.square().mean(-2, keepdim=True).sqrt()
    return x.sign() * size * torch.where(x.abs() > mean(_LEVELS) * size, _LEVELS[1], _LEVELS[0])


class Nodes:
    """`local`: every `STEPS_A_TURN` steps, the next quarter of the model goes out as signs."""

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

    def result(self, last_step: int) -> Tensor:
        for step in sorted(self._answers):
            self.receive(step)
        self.send_signs(last_step, torch.arange(len(self.shared)))
        self.receive(last_step + self.steps_a_turn)
        return self.shared


class LowRank(Nodes):
    """Rounds are half as long again. The bytes that this saves carry each hidden matrix's four largest directions of
    drift, in two bits, every second step."""

    steps_a_turn = 3

    def sync(self, step: int) -> None:
        super().sync(step)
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


class Pull(Nodes):
    """Each step takes a node's weights a twentieth of the way back to the shared ones. What it takes off still goes
    out in the next message, so no work is lost."""

    def __init__(self, replicas: Replicas) -> None:
        super().__init__(replicas)
        self._held_back = torch.zeros_like(self.weights)

    def drift(self) -> Tensor:
        return super().drift() + self._held_back

    def sync(self, step: int) -> None:
        pull = super().drift() / 20
        self.weights -= pull
        self._held_back += pull
        super().sync(step)

    def send_signs(self, step: int, blocks: Tensor) -> None:
        self.weights[:, blocks] += self._held_back[:, blocks]
        self._held_back[:, blocks] = 0
        super().send_signs(step, blocks)


ARMS: dict[str, type[Nodes]] = {
    "local": Nodes,
    "low-rank messages between longer rounds": LowRank,
    "matrices twice as often as the rest": MatricesTwice,
    "a pull toward the shared weights": Pull,
}


def on_nodes(arm: type[Nodes], values: Values) -> float:
    replicas = Replicas(job_of(values | {"batch_size": NODES * NODE_ROWS}), NODES, NODE_ROWS)
    nodes = arm(replicas)
    for step in range(1, values["steps"] + 1):
        replicas.step(step)
        nodes.sync(step)
    return replicas.validation_loss(nodes.result(values["steps"]))


def on_one_box(values: Values, share: float) -> float:
    steps = round(share * values["steps"] * NODES * NODE_ROWS / BOX_ROWS)
    replicas = Replicas(job_of(values | {"batch_size": BOX_ROWS, "steps": steps}), 1, NODE_ROWS)
    for step in range(1, steps + 1):
        replicas.step(step)
    return replicas.validation_loss(replicas.weights[0])


def main() -> None:
    parser = arguments(__doc__, steps=650)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--arms", type=int, default=len(ARMS), help="run only the first so many")
    args = parser.parse_args()
    torch.set_num_threads(1)
    base = small_run(args) | MODERN | {"model": shape(args.width, args.layers, qk_norm=True), "precision": "fp32"}
    base |= {"compile": not args.smoke, "eval_rows": 8 if args.smoke else 2048}
    runs: dict[str, Callable[[Values], float]] = {name: partial(on_nodes, arm) for name, arm in ARMS.items()}
    runs = dict(list(runs.items())[: args.arms])
    runs |= {f"one box, {share:.0%} of the tokens": partial(on_one_box, share=share) for share in (1, SHORTER)}

    kept = args.out / "losses.json"
    losses: dict[str, list[float]] = json.loads(kept.read_text()) if kept.exists() else {}
    for index, seed in enumerate(SEEDS[: 1 if args.smoke else None]):
        for name, run in runs.items():
            if len(losses.setdefault(name, [])) <= index:
                losses[name].append(run(base | {"seed": seed}))
                kept.write_text(json.dumps(losses, indent=1))
    *_, full, shorter = (mean(losses[name]) for name in runs)
    rows = []
    for name in runs:
        gain = NODES * cost_on_line(mean(losses[name]), (SHORTER, shorter), (1.0, full))
        rows.append([name, show_losses(losses[name]), f"{gain:.2f}" if name in ARMS else ""])
    show(args.out / "bytes_spent.json", ["arm", "validation loss by seed", "four nodes are worth"], rows)


if __name__ == "__main__":
    main()
