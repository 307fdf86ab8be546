"""How much a bf16 gradient buffer loses over many micro-batches, beside what bf16 passes lose anyway."""

import numpy as np
import torch

from benchmarks.common import arguments, show, small_run
from eftdist.cluster.hardware import probe
from eftdist.config.resolve import resolve
from eftdist.config.settings import parse
from eftdist.models.forward import FastLoss
from eftdist.models.weights import build_model
from eftdist.reporter import Reporter
from eftdist.train.batches import Batcher
from eftdist.train.job import make_job


def main() -> None:
    args = arguments(__doc__, steps=100).parse_args()
    job = make_job(resolve(None, parse(small_run(args)), probe(), False, Reporter()), probe(), Reporter())

    def gradient(passes: int, dtype: torch.dtype, buffer: torch.dtype) -> torch.Tensor:
        model = build_model(job.llama, torch.bfloat16, torch.device("cpu"), 0).to(dtype)
        for param in model.parameters():
            param.grad_dtype = buffer
        batch = Batcher(0, 1, 2, pin=False).batch(job.rows("train"), np.arange(2 * passes))
        for micro_batch in batch.micro_batches:
            (FastLoss(model, compiled=False, recompute=False)(micro_batch) / batch.targets).backward()
        return torch.cat([param.grad.flatten().float() for param in model.parameters()])

    rows = []
    for passes in (1, 4, 16, 64, 256):
        exact = gradient(passes, torch.float32, torch.float32)
        errors = [gradient(passes, torch.bfloat16, buffer) - exact for buffer in (torch.float32, torch.bfloat16)]
        rows.append([passes, *(f"{error.norm() / exact.norm():.2%}" for error in errors)])
    show(args.out / "accumulation.json", ["micro-batches", "error, fp32 buffer", "error, bf16 buffer"], rows)


if __name__ == "__main__":
    main()
