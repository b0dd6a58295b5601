"""What the WikiSQL job learns: by seed, in each precision, and in NF4 beside PEFT.

python -m tests.benchmarks.quality TRAIN.jsonl VALID.jsonl
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.numpy import save_file

from tests.benchmarks.memory import entrenar
from tests.support import models

STEPS, BATCH, LR = 30, 8, 1e-3


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def peft_on_dequantized_weights(folder, start, train, valid):
    base = models.save_through_nf4(folder / "dequantized", models.SMOLLM2)
    batches = [rows(train)[step * BATCH :][:BATCH] for step in range(STEPS)]
    optimizer = partial(torch.optim.AdamW, lr=LR, weight_decay=0)
    *_, weights = models.train_with_peft(base, start, batches, optimizer)
    save_file(weights, start / "adapter_model.safetensors")
    trained, tokenizer = models.load(base, start), transformers.AutoTokenizer.from_pretrained(base)
    total = count = 0
    for row in rows(valid):
        batch = models.padded_batch(tokenizer, [row])
        labelled = (batch["labels"] != -100).sum().item()
        total, count = total + trained(**batch).loss.item() * labelled, count + labelled
    return total / count


def main(folder, train, valid):
    recipe = {
        "model": models.SMOLLM2,
        "data": {"train": str(train), "val": str(valid)},
        "optimizer": {"lr": LR, "schedule": "constant", "warmup_steps": 0},
        "training": {"max_steps": STEPS, "batch_size": BATCH},
        "output": "run",
    }
    (folder / "job.yaml").write_text(json.dumps(recipe))

    def report(name, *settings):
        summary = entrenar(
            "train", folder / "job.yaml", "--overwrite", *(f"--set={x}" for x in settings)
        )
        memory = f"{summary['peak_bytes'] >> 20} MiB of {summary['planned_bytes'] >> 20} planned"
        print(
            f"{name}: loss {summary['eval_loss']:.4f}, {summary['skipped_steps']} skipped, {memory}"
        )

    def by_seed(seed):
        report(f"fp32, seed {seed}", f"training.seed={seed}", "precision=fp32")
        scores = entrenar("eval", folder / "run", "--data", valid, "--generate")
        print(f"  exact match {scores['exact_match']}")

    by_seed(0)
    for precision in ("bf16", "fp16"):
        report(precision, f"precision={precision}")
    start = models.save_adapter(folder / "start", models.SMOLLM2, spread=0, r=16, lora_alpha=32)
    report("NF4", "model.quantize=nf4", f"lora.init_from={start}", "data.shuffle=false")
    print(f"  PEFT: loss {peft_on_dequantized_weights(folder, start, train, valid):.4f}")
    for seed in (1, 2):
        by_seed(seed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), *(Path(file).resolve() for file in sys.argv[1:]))
