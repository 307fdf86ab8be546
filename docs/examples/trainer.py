"""A `Trainer` script, on a tiny Llama and Python's own documentation. Two lines are eftdist's.

Every friend runs: python trainer.py INVITE
"""

import argparse
import json
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from eftdist.callbacks import LocalStepsCallback  # eftdist


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("invite")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--out", default="tiny-llama")
    args = parser.parse_args()

    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    rows = [{"input_ids": row, "labels": row} for row in text.unfold(0, 64, 64)]
    shape = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 2, "num_hidden_layers": 2}
    settings = TrainingArguments(
        args.out,
        max_steps=args.steps,
        learning_rate=4e-3,
        warmup_steps=args.steps // 10,
        per_device_eval_batch_size=64,
        logging_steps=10,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=256, **shape)),
        settings,
        train_dataset=[row for number, row in enumerate(rows) if number % 20],
        eval_dataset=rows[::20],
        callbacks=[LocalStepsCallback(args.invite)],  # eftdist
    )
    trainer.train()
    trainer.save_model()
    print(json.dumps({"loss": trainer.evaluate()["eval_loss"], "own_steps": trainer.state.global_step}))


if __name__ == "__main__":
    main()
