"""Each exchange between the ranks, through the engine that a run uses, on gradients that are known in advance."""

import contextlib
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eftdist.models.batch import Batch, MicroBatch
from eftdist.models.spec import Loss, ModelSpec, model_spec
from eftdist.optim import RuleOptimizer
from eftdist.optim.fusion import has_bf16
from eftdist.parallel.base import ExchangeKind
from eftdist.parallel.codec import BLOCK
from eftdist.reporter import Reporter
from eftdist.rounds.events import Requests
from eftdist.run.assembly import Parts, assemble, rank_state
from eftdist.run.checkpoint.format import shard_file
from eftdist.run.checkpoint.resume import Checkpoint
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.config.rule_files import load_rule
from eftdist.run.config.settings import Settings
from eftdist.run.engines.base import Engine
from eftdist.run.engines.sharded import parameter_groups
from eftdist.run.node_plan import Plan
from eftdist.run.peers import Peers
from eftdist.tensor_files import save_tensors
from eftdist.tools.doctor.bench import (
    SMALL_SEQ_LEN,
    SMALL_SHAPE,
    SMALL_VOCABULARY,
    Bench,
    Check,
    Outcome,
    on_host,
    within,
)

_STEPS, _SAVE_AT, _SYNC_EVERY = 4, 2, 4
_LR = 2**-6  # a few steps of it are exact in bf16
_SIGN_RULE = "signum"  # which every exchange takes

Gradients = Callable[[list[Tensor], int, int], list[Tensor]]  # for these parameters, of a step and a rank


def _random(params: list[Tensor], step: int, rank: int) -> list[Tensor]:
    """Returns multiples of 1/8, so that sums over ranks are the same in any order."""
    generator = torch.Generator().manual_seed(rank * 100 + step)
    return [torch.randint(-7, 8, param.shape, generator=generator) / 8 for param in params]


def _signs(params: list[Tensor]) -> list[Tensor]:
    return [torch.where(x > 0, 1.0, -1.0) for x in _random(params, 0, 0)]


def _own_blocks(ranks: int, params: list[Tensor], step: int, rank: int) -> list[Tensor]:
    """Returns signs, which the codec carries exactly. One rank alone fills each block, so a lost message shows."""
    return [x * (torch.arange(x.numel()).view_as(x) // BLOCK % ranks == rank) for x in _signs(params)]


def _spec(gradients: Gradients, rank: int) -> ModelSpec:
    """A model whose loss is linear in its weights. A batch's one id is the step."""

    class Linear(ModelSpec):
        def loss(self, model: Any, **_: bool) -> Loss:
            params = list(model.parameters())

            def loss_of(batch: MicroBatch) -> Tensor:
                slopes = gradients(params, int(batch.ids), rank)
                return torch.stack([(w * g.to(w)).sum() for w, g in zip(params, slopes, strict=True)]).sum()

            return loss_of

    plain = model_spec(SMALL_SHAPE, SMALL_VOCABULARY, SMALL_SEQ_LEN)
    return Linear(plain.shape, plain.seq_len, plain.config)


def _steps(engine: Engine, peers: Peers, first: int, last: int) -> None:
    for step in range(first, last + 1):
        peers.before_step(Requests())
        loss = engine.step(Batch([MicroBatch(torch.tensor(step), torch.zeros(0))], 1, 1), _LR)
        list(peers.after_step(loss, 1, 1))


class _Trials:
    """Short runs of one exchange. They start from zero weights, so the weights are the sum of the updates."""

    def __init__(self, bench: Bench, kind: type[ExchangeKind]) -> None:
        self._bench, self._kind, self._world = bench, kind, bench.world
        usual = load_rule(Settings.opt)
        self._opt = _SIGN_RULE if kind.refusal(usual, usual.hyper()) else Settings.opt
        self._eager = cache(lambda: self._run(self._plan(self._opt, _random)))

    def _plan(self, opt: str, gradients: Gradients, compiled: bool = False) -> Plan:
        values = {"exchange": self._kind.name, "opt": opt, "lr": _LR, "steps": _STEPS, "weight_decay": 0.0}
        values |= {} if self._kind.synchronous else {"sync_every": _SYNC_EVERY}
        return self._bench.small_plan(_spec(gradients, self._world.rank), compiled=compiled, **values)

    def _assemble(self, plan: Plan, saved: Checkpoint | None = None) -> tuple[Engine, Peers]:
        model = plan.model.build(self._bench.dtype, self._bench.device, 0, saved.folder if saved else None)
        for param in () if saved else model.parameters():
            param.detach().zero_()
        return assemble(Parts(model, plan, self._world, self._bench.accelerator, Reporter(), saved))

    def _finish(self, engine: Engine, peers: Peers, first: int) -> list[Tensor]:
        _steps(engine, peers, first, _STEPS)
        with peers.showing_result():
            return on_host(engine.weights().values())

    def _run(self, plan: Plan) -> list[Tensor]:
        return self._finish(*self._assemble(plan), 1)

    def _if_replicas_agree(self, weights: list[Tensor], outcome: Outcome) -> Outcome:
        checksums = self._world.gather([zlib.crc32(x.numpy().data) for x in weights])
        agree = all(each == checksums[0] for each in checksums)
        return outcome if agree else outcome._replace(passed=False, detail="the ranks' weights differ")

    def _count_wrong(self, weights: list[Tensor], found: list[Tensor], expected: list[Tensor]) -> Outcome:
        wrong = sum(int((x != y).sum()) for x, y in zip(found, expected, strict=True))
        detail = f"{wrong:,} of {sum(x.numel() for x in found):,} weights are wrong" if wrong else "exact"
        return self._if_replicas_agree(weights, Outcome(not wrong, detail, {"wrong_weights": wrong}))

    def known_answer(self) -> Outcome:
        weights = self._run(self._plan(_SIGN_RULE, partial(_own_blocks, self._world.size)))
        if self._kind.synchronous:
            return self._count_wrong(weights, weights, [-_STEPS * _LR * x for x in _signs(weights)])
        # An outer step chooses its own length.
        return self._count_wrong(weights, [x.sign() for x in weights], [-x for x in _signs(weights)])

    def one_process(self, opt: str) -> Outcome:
        plan = self._plan(opt, _random)
        weights = self._eager() if opt == self._opt else self._run(plan)
        model = plan.model.build(torch.float32, torch.device("cpu"), 0)
        params = list(model.parameters())
        for param in params:
            param.detach().zero_()
        optimizer = RuleOptimizer(parameter_groups(model, plan), load_rule(opt), _LR, fused=False)
        for step in range(1, _STEPS + 1):
            parts = [_random(params, step, rank) for rank in range(self._world.size)]
            for param, *terms in zip(params, *parts, strict=True):
                param.grad = torch.stack(terms).sum(0)
            optimizer.step()
        in_bf16 = load_rule(opt).matrix and has_bf16(self._bench.device)  # Newton–Schulz then runs in it
        tolerance = 1e-1 if in_bf16 else 1e-3 if self._bench.dtype == torch.float32 else 2e-2
        return self._if_replicas_agree(weights, within(weights, on_host(params), tolerance))

    def fused(self) -> Outcome:
        """Compares the compiled kernels with eager ones. Rounding may flip a few signs."""
        expected, weights = self._eager(), self._run(self._plan(self._opt, _random, compiled=True))
        whole, expected_whole = (torch.cat([x.flatten() for x in each]) for each in (weights, expected))
        return self._if_replicas_agree(weights, within([whole], [expected_whole], 5e-2))

    def offloaded(self) -> Outcome:
        """On a GPU this is what runs the pinned buffers and the copy streams."""
        weights = self._run(replace(self._plan(self._opt, _random), auto_offload="optimizer"))
        return self._count_wrong(weights, weights, self._eager())

    def resume(self) -> Outcome:
        plan, world = self._plan(self._opt, _random), self._world
        neighbours = [rank for rank in range(world.size) if world.node_of(rank) == world.node_of(world.rank)]
        with contextlib.nullcontext() if world.local_rank else tempfile.TemporaryDirectory() as name:
            folder, (engine, peers) = Path(world.gather(name)[neighbours[0]]), self._assemble(plan)
            _steps(engine, peers, 1, _SAVE_AT)
            save_tensors(rank_state(engine, peers, folder), folder / shard_file(world.rank))
            with peers.showing_result():
                replica = {name: x.detach().cpu() for name, x in engine.weights().items()}
                if not world.local_rank:
                    plan.model.write(folder, replica, {})
            expected = self._finish(engine, peers, _SAVE_AT + 1)
            world.gather(None)
            weights = self._finish(*self._assemble(plan, Checkpoint(folder, _SAVE_AT, {}, neighbours)), _SAVE_AT + 1)
            return self._count_wrong(weights, weights, expected)  # which also waits until all have read the files


def exchange_checks(bench: Bench) -> Iterator[Check]:
    """The compiled ones come last, since an exception ends all that follow it."""
    trials = {name: _Trials(bench, kind) for name, kind in EXCHANGES.items()}
    for name, kind in EXCHANGES.items():
        avoid = f"--exchange {next(other for other in EXCHANGES if other != name)}"
        yield Check(f"exchange {name}", avoid, trials[name].known_answer)
        for opt, flags in ((Settings.opt, avoid), ("muon", f"--opt {Settings.opt}")) if kind.exact else ():
            yield Check(f"exchange {name} with {opt}", flags, partial(trials[name].one_process, opt))
        yield Check(f"exchange {name}, resumed", avoid, trials[name].resume)
        yield Check(f"exchange {name}, offloaded", "--offload none", trials[name].offloaded)
    for name in EXCHANGES:
        yield Check(f"exchange {name}, fused", "--no-compile", trials[name].fused, bench.not_compiled)
