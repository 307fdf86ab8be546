"""The estimate of memory, against what a real run and a real pass take."""

import json

import pytest
import torch

from eftdist.launcher.hardware import Machine
from eftdist.models.batch import MicroBatch
from eftdist.models.spec import Pass
from eftdist.reporter import Reporter
from eftdist.run.config.asked import Asked
from eftdist.run.config.settings import parse
from eftdist.run.job import configure, planned_model
from eftdist.run.node_plan import Plan
from eftdist.run.plan import estimates
from tests.models.zoo import ZOO, spec_of

DEEP = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4, "num_hidden_layers": 12}


def estimate_and_peak(cli, rows, model=DEEP, **more):
    run = {"model": model, "data": "builtin", "tokenizer": "bytes", "pack": True, "seq_len": 128, "compile": False}
    run |= {"steps": 3, "batch_size": rows, "micro_batch_size": rows, "eval_rows": 1} | more
    (cli.folder / "run.json").write_text(json.dumps(run))
    cli(f"pretrain --config run.json --out {rows}")
    machine = Machine(0, "CPU", 2**36, False, 1, None)
    settings = configure(Asked.read(None, parse(run)), machine, 1, Reporter())
    plan = Plan(settings, machine, planned_model(settings), 1, 1, 1, micro_batch=rows)
    return sum(estimates.memory(plan).values()), cli.metrics(str(rows))[-1]["memory_bytes"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.slow
def test_the_estimate_errs_high_on_a_real_run(cli, precision):
    (small_estimate, small_peak), (estimate, peak) = (estimate_and_peak(cli, n, precision=precision) for n in (1, 16))
    assert small_peak < small_estimate and peak < estimate
    # What the rows add, so that slack in the interpreter's share cannot hide a shortfall in theirs.
    assert peak - small_peak < estimate - small_estimate < 2.5 * (peak - small_peak)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ZOO)
def test_the_estimate_covers_what_a_pass_saves_on_a_card(card_arithmetic, kind, dtype):
    spec, saved = spec_of(kind, vocabulary=16, seq_len=48), {}
    model = spec.build(dtype, torch.device("cpu"), 0)

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()  # held, so that no address comes twice

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        spec.loss(model, compiled=False, recompute=False)(MicroBatch(torch.ones(4, 48).long(), torch.arange(191)))
    weights = {param.untyped_storage().data_ptr() for param in model.parameters()}
    measured = sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
    assert measured < spec.activation_bytes(Pass(4, "cuda", dtype.itemsize, False, False, True)) < 6 * measured
