"""Chooses the optimizer, rate, rows and passes of `--config finetune`, on a published model and a small corpus."""

import json
from itertools import accumulate, takewhile
from pathlib import Path

from benchmarks.common import Values, arguments, best_rate, run_all, run_name, show
from eftdist.data.sources import builtin_documents
from eftdist.run.checkpoint.run_folder import RunFolder

FIRST_RATES = {"adamw": 3e-4, "eftom": 1e-3}
_STEP_TOKENS, _VALIDATION_TOKENS, _CHARACTERS_A_TOKEN = 512, 2048, 4


def write_corpus(folder: Path, tokens: int) -> tuple[Path, Path]:
    """The new text is Python's language reference. Its training and validation documents alternate."""
    paths = folder / "new-train.jsonl", folder / "new-held-out.jsonl"
    for path, documents in zip(paths, (builtin_documents()[::2], builtin_documents()[1::2]), strict=True):
        sizes = takewhile(lambda size: size < tokens * _CHARACTERS_A_TOKEN, accumulate(map(len, documents)))
        path.write_text("".join(json.dumps(text) + "\n" for text, _ in zip(documents, sizes, strict=False)))
    return paths


def main() -> None:
    parser = arguments(__doc__, steps=16)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    train, held_out = write_corpus(args.out, args.steps * _STEP_TOKENS)
    base: Values = {"fork_from": args.model, "data": str(train), "val_data": [str(held_out), args.data]}
    base |= {"clip": 1, "schedule": "linear", "warmup": "5%", "min_lr": 0, "eval_every": 0, "compile": False}
    rows: dict[str, list[str]] = {}

    def new_text_loss(opt: str, lr: float, epochs: int = 1, seq_len: int = 256) -> float:
        variant = {"opt": opt, "lr": lr, "epochs": epochs, "seq_len": seq_len}
        shape = {"batch_size": _STEP_TOKENS // seq_len, "eval_rows": _VALIDATION_TOKENS // seq_len}
        out = args.out / run_name(variant)
        run_all({out: base | variant | shape})
        first, *_, last = (list(x["val_loss_by_source"].values()) for x in RunFolder(out).metrics() if "val_loss" in x)
        changes = [f"{after - before:+.3f}" for before, after in zip(first, last, strict=True)]
        rows[out.name] = [opt, f"{lr:g}", str(epochs), str(seq_len), *changes]
        return last[0]

    rates = {
        opt: best_rate(lambda lr, opt=opt: new_text_loss(opt, lr), first, args.smoke, doublings=1.5)  # type: ignore[misc]
        for opt, first in FIRST_RATES.items()
    }
    best = min(rates, key=lambda opt: new_text_loss(opt, rates[opt]))
    if not args.smoke:
        for epochs in (2, 4):
            new_text_loss(best, rates[best], epochs)
        new_text_loss(best, rates[best], seq_len=512)
    header = ["optimizer", "lr", "passes", "row length", "loss on the new text", "loss on --data"]
    show(args.out / "finetune.json", header, list(rows.values()))


if __name__ == "__main__":
    main()
