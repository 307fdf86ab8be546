"""Measures what nodes gain over one box at three sizes of model, and fits the law that the planner uses.

The nodes are simulated, with `local`'s own schedule, codec and outer step. Both sides keep `modern`'s defaults, so
neither is tuned. A node's rows stand for its speed.
"""

from functools import partial

import numpy as np

from benchmarks.common import arguments, show, show_losses
from benchmarks.nodes.methods import Local
from benchmarks.nodes.simulated import NODE_ROWS, Simulations, Size
from eftdist.rounds.arithmetic import outer_lr_for

SMALL, MIDDLE, LARGE = Size(32, 2), Size(64, 2), Size(96, 3, seeds=(0,))
FOUR, SYNC_EVERY = [NODE_ROWS] * 4, 8
# Each with its nodes' rows and the steps in its rounds.
RUNS = [
    (LARGE, FOUR, SYNC_EVERY),
    (MIDDLE, FOUR, SYNC_EVERY),
    (SMALL, FOUR, SYNC_EVERY),
    (MIDDLE, [32, 16, 16, 8], SYNC_EVERY),
    (MIDDLE._replace(seeds=(0,)), FOUR[:2], SYNC_EVERY),
    (MIDDLE._replace(seeds=(0,)), FOUR, 24),
    (LARGE, FOUR, 24),
]


def name_of(rows: list[int], sync_every: int) -> str:
    return f"rows {'+'.join(map(str, rows))}, rounds of {sync_every}"


def main() -> None:
    args = arguments(__doc__, steps=0).parse_args()
    simulations, runs = Simulations(args), RUNS[2:4] if args.smoke else RUNS
    for size, rows, sync_every in runs:
        outer_lr = outer_lr_for([each / sum(rows) for each in rows])
        method = partial(Local, sync_every=sync_every, outer_lr=outer_lr, outer_beta=0.0)
        simulations.add(size, name_of(rows, sync_every), rows, method)
    simulations.train()

    table, rounds, extra_tokens = [], [], []
    for size, rows, sync_every in runs:
        name = name_of(rows, sync_every)
        gain, losses = simulations.gain(size, name, rows), simulations.losses(size, name)
        box = show_losses(simulations.box_losses(size))
        own_rounds = simulations.steps(size, rows) / sync_every
        table.append([size.parameters, name, round(own_rounds), show_losses(losses), box, f"{gain:.2f}"])
        if rows == FOUR:
            rounds.append(own_rounds)
            extra_tokens.append(len(FOUR) / gain - 1)
    show(args.out / "sizes.json", ["parameters", "nodes", "rounds", "validation loss", "one box's", "gain"], table)
    if not args.smoke:
        power, log_factor = np.polyfit(np.log(rounds), np.log(extra_tokens), 1)
        print(f"Four nodes need 1 + {np.exp(log_factor):.2f} × rounds^{power:.2f} times the tokens of one box.")


if __name__ == "__main__":
    main()
