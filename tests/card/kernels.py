"""`make kernels`: every fused kernel, as a card would get it, against the same function run eagerly.

The calls are recorded from short runs, so a new kernel or exchange is covered with no change here. Triton chooses
between compiling and interpreting when it is imported, so each is a process of its own.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from eftdist.exchange import LocalSteps, ShardedOptimizer
from eftdist.models import forward
from eftdist.optim import RuleOptimizer, fusion
from eftdist.optim.rules import RULES
from eftdist.run.config.exchanges import EXCHANGES
from tests.card import fake_card
from tests.card.blocks import block_calls

DTYPES = (torch.float32, torch.bfloat16)


def step_thrice(make, dtype):
    param = torch.nn.Parameter(torch.randn(30, 47).to(dtype))  # its last block has padding
    optimizer = make([param])
    for _ in range(3):
        optimizer.zero_grad()
        (param * torch.randn_like(param)).sum().backward()
        optimizer.step()


def run_everything():
    for dtype in DTYPES:
        for name, kind in EXCHANGES.items():
            for rule in (RULES[rule] for rule in ("eftom", "signum", "adamw", "muon")):

                def make(params, name=name, kind=kind, rule=rule):
                    exchange = name if kind.synchronous else "dense"
                    optimizer = ShardedOptimizer(params, rule, 0.01, exchange=exchange, clip=1.0, fused=True)
                    return optimizer if kind.synchronous else LocalSteps(optimizer, sync_every=4)

                if not kind.refusal(rule, rule.hyper()):
                    step_thrice(make, dtype)
        step_thrice(lambda params: RuleOptimizer(params, "eftom", 0.01, fused=True), dtype)
        fusion.fused(forward._loss_and_slope)(torch.randn(7, 384).to(dtype), torch.randint(384, (7,)))


def copies(leaves):
    return [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in leaves]


def as_from_three_ranks(argument):
    if type(argument) is list and argument and argument[0].dtype == torch.uint8:
        return [argument[0].roll(shift, 0) for shift in range(3)]
    return argument


def record_calls():
    """By name: a function of tensors alone, and the tensors of its last call."""
    calls = {}

    def note(function, arguments):
        leaves, structure = tree_flatten(tuple(map(as_from_three_ranks, arguments)))
        leaves = copies(leaves)
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]

        def of_tensors(*given):
            given = iter(given)
            result = function(*tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], structure))
            return tuple(x for x in tree_leaves(result) if x is not None)

        rule = [x.name for x in leaves if hasattr(x, "sign_size")]
        width = "bf16" if any(x.dtype == torch.bfloat16 for x in tensors) else "fp32"
        calls[" ".join([function.__name__, *rule, width, *["flat"] * (tensors[0].ndim == 1)])] = of_tensors, tensors

    def recording(function, mode=None):
        def call(*arguments):
            note(function, arguments)
            return function(*arguments)

        return call

    fusion.own_compilation, fusion._any_length = recording, lambda argument: argument
    torch.manual_seed(0)
    run_everything()
    return calls | block_calls()


def difference(found, expected):
    """Relative; for a message or a checksum, the share of its elements that differ."""
    if not expected.is_floating_point():
        return (found != expected).double().mean().item()
    return ((found.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def compile_all(folder):
    calls = record_calls()
    fake_card.install(folder)
    for name, (function, tensors) in calls.items():
        code = fake_card.generate(function, tensors, any_length=not name.startswith("block"))
        (folder / f"{name}.txt").write_text(code)
        kernels = fake_card.kernels_in(code)
        has_bf16 = any(x.dtype == torch.bfloat16 for x in tensors) or "muon" in name
        cards = [each for each in fake_card.ARCHITECTURES if each >= fake_card.FIRST_WITH_BF16 or not has_bf16]
        assert kernels and all(kernel.cubin(folder, each) for kernel in kernels for each in cards)
        print(f"{name:40} {len(kernels)} compiled", flush=True)


def interpret_all(folder):
    wrong = []
    np.seterr(all="ignore")  # the interpreter also computes the lanes that are masked off
    for name, (function, tensors) in record_calls().items():
        ours, theirs = copies(tensors), copies(tensors)
        found = [*fake_card.interpret((folder / f"{name}.txt").read_text(), folder, ours), *ours]
        with torch.no_grad():
            expected = [*function(*theirs), *theirs]
        # The interpreter cuts a float32 down to bf16, where a card rounds it.
        limits = [2**-7 if x.dtype == torch.bfloat16 else 1e-5 if x.is_floating_point() else 0 for x in expected]
        if name.startswith("update muon"):  # a card orthogonalizes in bf16, and this CPU in float32
            limits = [max(limit, 2e-4) for limit in limits]
        if name.startswith("block") and name.endswith("bf16"):  # a fused kernel rounds less often than eager code
            limits = [0.05] * len(limits)
        errors = [difference(x, y) for x, y in zip(found, expected, strict=True)]
        agrees = all(error <= limit for error, limit in zip(errors, limits, strict=True))
        wrong += [name] * (not agrees)
        print(f"{name:40} {'agrees' if agrees else f'DIFFERS {errors}'}, within {max(errors):.1e}", flush=True)
    sys.exit(f"These differ from eager: {', '.join(wrong)}" if wrong else 0)


def main():
    with tempfile.TemporaryDirectory() as folder:
        for stage, interprets in (("compile", "0"), ("interpret", "1")):
            caches = {"TRITON_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_INTERPRET": interprets}
            command = [sys.executable, "-m", "tests.card.kernels", stage, folder]
            if code := subprocess.run(command, env=os.environ | caches).returncode:
                sys.exit(code)


if __name__ == "__main__":
    if sys.argv[1:]:
        {"compile": compile_all, "interpret": interpret_all}[sys.argv[1]](Path(sys.argv[2]))
    else:
        main()
