"""The CPU baseline: LoRA on chat data with TRL, PEFT and PyTorch.

Rank 16, alpha 32, all linear layers, fp32, no recomputation, 8 rows a step, loss on the last turn.
"""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer


class Report(TrainerCallback):
    tokens = 0

    def on_log(self, args, state, control, logs=None, **kwargs):
        if "loss" in logs:
            line = {"step": state.global_step, "tokens": logs["num_tokens"] - self.tokens}
            self.tokens = logs["num_tokens"]
            with Path(args.output_dir).with_name("metrics.jsonl").open("a") as file:
                file.write(json.dumps(line) + "\n")


def targets(model):
    """As entrenar has them: the experts of a token divide the rank, and routers are frozen."""
    if not (top_k := getattr(AutoConfig.from_pretrained(model), "num_experts_per_tok", 0)):
        return {"target_modules": "all-linear"}
    return {
        "target_modules": [f"{x}_proj" for x in "qkvo"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
        "rank_pattern": {r"experts\.\w+": 16 // top_k},
        "alpha_pattern": {r"experts\.\w+": 32 // top_k},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()

    rows = [json.loads(line)["messages"] for line in options.data.open(encoding="utf-8")]
    config = SFTConfig(
        output_dir=str(options.output / "trainer"), max_steps=options.steps,
        per_device_train_batch_size=8, learning_rate=1e-3, lr_scheduler_type="constant",
        weight_decay=0.0, max_grad_norm=1.0, bf16=False, use_cpu=True,
        gradient_checkpointing=False, max_length=None, logging_steps=1, save_strategy="no",
        report_to=[], disable_tqdm=True, model_init_kwargs={"dtype": torch.float32},
    )  # fmt: skip
    SFTTrainer(
        options.model,
        config,
        train_dataset=Dataset.from_list([{"prompt": m[:-1], "completion": m[-1:]} for m in rows]),
        callbacks=[Report()],
        peft_config=LoraConfig(r=16, lora_alpha=32, **targets(options.model)),
    ).train()


if __name__ == "__main__":
    main()
