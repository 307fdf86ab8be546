"""TRL's supervised fine-tuning of SmolLM2-135M with a LoRA, on Python's own documentation. Two lines are eftdist's.

Only the LoRA travels. Every friend runs: python sft_lora.py INVITE
"""

import argparse
import json
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from eftdist.callbacks import LocalStepsCallback  # eftdist


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("invite")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--eval-rows", type=int, default=32)
    parser.add_argument("--out", default="lora")
    args = parser.parse_args()

    paragraphs = dict.fromkeys(" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    texts = Dataset.from_dict({"text": [text for text in paragraphs if len(text) > 250]})
    splits = texts.train_test_split(args.eval_rows, seed=0)
    settings = SFTConfig(
        args.out,
        max_steps=args.steps,
        max_length=64,
        per_device_train_batch_size=2,
        learning_rate=2e-3,
        logging_steps=5,
        gradient_checkpointing=False,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = SFTTrainer(
        args.model,
        settings,
        train_dataset=splits["train"],
        eval_dataset=splits["test"],
        peft_config=LoraConfig(r=4, task_type="CAUSAL_LM"),
        callbacks=[LocalStepsCallback(args.invite)],  # eftdist
    )
    trainer.train()
    trainer.save_model()
    print(json.dumps({"loss": trainer.evaluate()["eval_loss"], "own_steps": trainer.state.global_step}))


if __name__ == "__main__":
    main()
