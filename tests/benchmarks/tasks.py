"""An epoch of DPO, and one of SFT under a long system prompt, beside TRL on this machine's CPU.

python -m tests.benchmarks.tasks [--rows 24] [dpo] [sft]

Both sides train rank 16 on all linear layers, in fp32, 8 rows a step, without recomputation.
The times run from a loaded model to the last update, and so include DPO's reference pass.
"""

import argparse
import json
import random
import re
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig

from tests.benchmarks.cpu import ENTRENAR, MODEL
from tests.support.models import write_rows

PROMPT, ANSWER = 160, 40  # DPO's tokens
SYSTEM, EXCHANGE = 400, 60  # SFT's
MARKUP = 5  # tokens that the chat template puts around a turn


def writer():
    """A function for random texts of exactly so many tokens."""
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL).get_vocab()
    words = sorted(x[1:] for x, n in tokens.items() if n < 5000 and re.fullmatch("Ġ[a-z]{3,}", x))
    choose = random.Random(0)
    return lambda count: "".join(f" {word}" for word in choose.choices(words, k=count))


def pairs(count):
    text = writer()
    return [
        {"prompt": text(PROMPT), "chosen": text(ANSWER - 1), "rejected": text(ANSWER - 1)}
        for _ in range(count)
    ]


def exchanges(count):
    text = writer()
    system = {"role": "system", "content": text(SYSTEM - MARKUP)}

    def turn(role):
        return {"role": role, "content": text(EXCHANGE // 2 - MARKUP)}

    return [
        {"prompt": [system, turn("user")], "completion": [turn("assistant")]} for _ in range(count)
    ]


def ours(task, rows, share):
    """Seconds, tokens, and tokens computed."""
    with tempfile.TemporaryDirectory() as name:
        data = {"train": str(write_rows(Path(name, "rows.jsonl"), rows))}
        data |= {"chat_template": False} if task == "dpo" else {}  # as TRL reads strings
        recipe = {"model": MODEL, "task": task, "data": data, "device": "cpu", "output": "run"}
        recipe |= {"training": {"share_prefixes": share}, "checkpoint_policy": "save_all"}
        Path(name, "job.yaml").write_text(json.dumps(recipe))
        command = [ENTRENAR, "train", "job.yaml", "--json", "--quiet"]
        subprocess.run([*command, "--warm"], cwd=name, check=True, stdout=subprocess.DEVNULL)
        summary = json.loads(subprocess.check_output(command, cwd=name))
        lines = list(map(json.loads, Path(name, "run/metrics.jsonl").read_text().splitlines()))
    tokens, computed = (sum(line[key] for line in lines) for key in ("tokens", "computed_tokens"))
    return tokens / summary["tokens_per_second"], tokens, computed


def theirs(task, rows):
    trainer, config = (
        (trl.DPOTrainer, trl.DPOConfig) if task == "dpo" else (trl.SFTTrainer, trl.SFTConfig)
    )
    with tempfile.TemporaryDirectory() as name:
        options = config(
            output_dir=name, num_train_epochs=1, per_device_train_batch_size=8, bf16=False,
            use_cpu=True, gradient_checkpointing=False, max_length=None, save_strategy="no",
            report_to=[], disable_tqdm=True, model_init_kwargs={"dtype": torch.float32},
        )  # fmt: skip
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        ready = trainer(
            MODEL, args=options, train_dataset=Dataset.from_list(rows), peft_config=lora
        )
        started = time.perf_counter()
        ready.train()
        return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["dpo", "sft"])
    parser.add_argument("--rows", type=int, default=24)
    options = parser.parse_args()
    lines = [f"{'':18}{'tokens':>8}{'computed':>10}{'seconds':>9}{'TRL':>8}{'ratio':>7}"]
    for task in options.tasks:
        rows = {"dpo": pairs, "sft": exchanges}[task](options.rows)
        runs = {"shared": ours(task, rows, True), "not shared": ours(task, rows, False)}
        peer = theirs(task, rows)
        lines += [
            f"{task}, {name:13}{tokens:8}{computed:10}{own:9.1f}{peer:8.1f}{peer / own:7.2f}"
            for name, (own, tokens, computed) in runs.items()
        ]
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
