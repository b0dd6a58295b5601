"""The fastest PyTorch baseline found: a PEFT loop under torch.compile, on the job of `peer_trl`.

Rows are packed without padding, and the LM head runs on the trained tokens only.
"""

import argparse
import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH = 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(base, adapter).train()
    for block in base.model.layers:
        block.compile(dynamic=True)
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, weight_decay=0, fused=True)
    rows = [json.loads(line)["messages"] for line in options.data.open(encoding="utf-8")]
    options.output.mkdir()
    for step in range(options.steps):
        ids, positions, scored = [], [], []
        for messages in rows[step * BATCH :][:BATCH]:
            row = tokenizer.apply_chat_template(messages)["input_ids"]
            prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
            scored += range(len(ids) + len(prompt["input_ids"]) - 1, len(ids) + len(row) - 1)
            ids += row
            positions += range(len(row))
        tokens, kept = torch.tensor([ids]), torch.tensor(scored)
        inputs = {"input_ids": tokens, "position_ids": torch.tensor([positions])}
        logits = model(**inputs, use_cache=False, logits_to_keep=kept).logits
        torch.nn.functional.cross_entropy(logits[0], tokens[0, kept + 1]).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with (options.output / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step + 1, "tokens": len(ids)}) + "\n")


if __name__ == "__main__":
    main()
