"""Measures the error that a bf16 gradient buffer adds over many micro-batches, beside that of bf16 compute."""

import torch

from benchmarks.common import arguments, job_of, show, small_run
from eftdist.run.batches import Batcher
from eftdist.run.config.settings import parse


def main() -> None:
    args = arguments(__doc__, steps=100).parse_args()
    job = job_of(parse(small_run(args)))

    def gradient(micro_batches: int, dtype: torch.dtype, buffer: torch.dtype) -> torch.Tensor:
        model = job.model.build(torch.bfloat16, torch.device("cpu"), 0).to(dtype)
        for param in model.parameters():
            param.grad_dtype = buffer
        batch = Batcher(0, 1, 2, pin=False).batch(job.corpus.typical_rows(2 * micro_batches))
        for micro_batch in batch.micro_batches:
            (job.model.loss(model, compiled=False, recompute=False)(micro_batch) / batch.targets).backward()
        return torch.cat([param.grad.flatten().float() for param in model.parameters()])

    rows = []
    for count in (1, 4, 16, 64, 256)[: 2 if args.smoke else None]:
        exact = gradient(count, torch.float32, torch.float32)
        errors = [gradient(count, torch.bfloat16, buffer) - exact for buffer in (torch.float32, torch.bfloat16)]
        rows.append([count, *(f"{error.norm() / exact.norm():.2%}" for error in errors)])
    show(args.out / "accumulation.json", ["micro-batches", "error, fp32 buffer", "error, bf16 buffer"], rows)


if __name__ == "__main__":
    main()
