"""Times the work beside a run's steps: resuming early and late, and a checkpoint."""

import shutil
import time
from pathlib import Path

from benchmarks.common import Values, arguments, run_all, show

TINY = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}


def resuming(data: str, out: Path, late: int) -> list[list[str]]:
    """Times a run that resumes, takes one step and saves a checkpoint."""
    run = {"model": TINY, "data": data, "tokenizer": "bytes", "seq_len": 8, "pack": True, "batch_size": 1}
    run |= {"steps": 2 * late, "eval_rows": 1, "nproc": 1}
    rows = []
    for step in (10, late):
        run_all({out / "resumed": run | {"stop_at": step}})
        start = time.perf_counter()
        run_all({out / "resumed": run | {"stop_at": step + 1}})
        rows.append([f"{step:,}", f"{time.perf_counter() - start:.2f} s"])
    return rows


def saving(data: str, model: Values, out: Path) -> list[list[str]]:
    run = model | {"data": data, "batch_size": 2, "steps": 9, "save_every": 4, "eval_rows": 1}
    [summary] = run_all({out / "saved": run | {"exchange": "onebit", "nproc": 1}})
    held, writing = (summary["save_seconds"][name] for name in ("held", "writing"))
    return [[f"{held:.2f} s", f"{writing:.2f} s", f"{held / writing:.0%}"]]


def main() -> None:
    args = arguments(__doc__, steps=10_000).parse_args()
    work = args.out / "overheads"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    model: Values = {"model": TINY, "tokenizer": "bytes"} if args.smoke else {"model": "llama-60m", "tokenizer": "t5"}
    show(args.out / "resume.json", ["after step", "resuming"], resuming(args.data, work, args.steps))
    show(args.out / "save.json", ["loop held", "writing", "share"], saving(args.data, model, work))


if __name__ == "__main__":
    main()
