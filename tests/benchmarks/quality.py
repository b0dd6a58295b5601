"""What the WikiSQL job learns: by seed with and without int8, in each precision, and in NF4.

python -m tests.benchmarks.quality TRAIN.jsonl VALID.jsonl [--only seeds precisions nf4]
"""

import argparse
import json
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import torch
import transformers
from safetensors.numpy import save_file

from tests.benchmarks.memory import entrenar
from tests.support import models

STEPS, BATCH, LR = 30, 8, 1e-3
PARTS = ("seeds", "precisions", "nf4")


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


def main(folder, train, valid, parts):
    recipe = {
        "model": models.SMOLLM2,
        "data": {"train": str(train), "val": str(valid)},
        "optimizer": {"lr": LR, "schedule": "constant", "warmup_steps": 0},
        "training": {"max_steps": STEPS, "batch_size": BATCH},
        "device": "cpu",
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

    for seed, quantize in product(range(3), ("none", "int8")) if "seeds" in parts else ():
        report(f"seed {seed}, {quantize}", f"training.seed={seed}", f"model.quantize={quantize}")
        scores = entrenar("eval", folder / "run", "--data", valid, "--generate")
        print(
            f"  on the exact base: loss {scores['loss']:.4f}, exact match {scores['exact_match']}"
        )
    for precision in ("bf16", "fp16") if "precisions" in parts else ():
        report(precision, f"precision={precision}")
    if "nf4" in parts:
        start = models.save_adapter(folder / "start", models.SMOLLM2, spread=0, r=16, lora_alpha=32)
        report("NF4", "model.quantize=nf4", f"lora.init_from={start}", "data.shuffle=false")
        print(f"  PEFT: loss {peft_on_dequantized_weights(folder, start, train, valid):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs=2)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), *(file.resolve() for file in options.files), options.only)
