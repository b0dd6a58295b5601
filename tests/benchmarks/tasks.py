"""An epoch of each of several tasks, beside TRL on this machine's CPU.

python -m tests.benchmarks.tasks [--rows 24] [dpo] [sft] [kto] [reward] [distill]

Both sides train rank 16 on all linear layers, in fp32, 8 rows a step, without recomputation. Each
has a process of its own. The times run from a loaded model to the last update, and so include
reference passes and sampling. SFT's rows have a long system prompt.
"""

import argparse
import json
import multiprocessing
import random
import re
import resource
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import transformers
import trl
from datasets import Dataset
from peft import LoraConfig

from tests.benchmarks.cpu import ENTRENAR, MODEL
from tests.support.models import write_rows

TEACHER = MODEL.replace("135M", "360M")
PROMPT, ANSWER = 160, 40  # tokens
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


def votes(count):
    rows = enumerate(pairs(count))
    return [{"prompt": x["prompt"], "completion": x["chosen"], "label": i % 2 > 0} for i, x in rows]


def prompts(count):
    return [{"prompt": row["prompt"]} for row in pairs(count)]


class Job(NamedTuple):
    rows: object
    trainer: str  # TRL's
    ours: tuple = ()  # keys of the task
    theirs: tuple = (("max_length", None),)


JOBS = {
    "dpo": Job(pairs, "DPO"),
    "sft": Job(exchanges, "SFT"),
    "kto": Job(votes, "KTO"),
    "reward": Job(pairs, "Reward"),
    "distill": Job(
        prompts,
        "Distillation",
        (("teacher", TEACHER), ("max_new_tokens", ANSWER)),
        (("max_completion_length", ANSWER),),
    ),
}


class Measured(NamedTuple):
    seconds: float
    tokens: int
    computed: int
    peak: float  # GiB


def ours(task, rows, share):
    with tempfile.TemporaryDirectory() as name:
        data = {"train": str(write_rows(Path(name, "rows.jsonl"), rows))}
        data |= {} if task == "sft" else {"chat_template": False}  # as TRL reads strings
        recipe = {"model": MODEL, "task": {"name": task, **dict(JOBS[task].ours)}, "data": data}
        recipe |= {"training": {"share_prefixes": share}, "checkpoint_policy": "save_all"}
        Path(name, "job.yaml").write_text(json.dumps(recipe | {"device": "cpu", "output": "run"}))
        command = [ENTRENAR, "train", "job.yaml", "--json", "--quiet"]
        subprocess.run([*command, "--warm"], cwd=name, check=True, stdout=subprocess.DEVNULL)
        summary = json.loads(subprocess.check_output(command, cwd=name))
        lines = list(map(json.loads, Path(name, "run/metrics.jsonl").read_text().splitlines()))
    tokens, computed = (sum(line[key] for line in lines) for key in ("tokens", "computed_tokens"))
    seconds = tokens / summary["tokens_per_second"]
    return Measured(seconds, tokens, computed, summary["peak_bytes"] / 2**30)


def theirs(task, rows):
    """Seconds, the peak in GiB, and for distillation the tokens, as the answers are sampled."""
    job, in_fp32 = JOBS[task], {"dtype": "float32"}
    trainer, config = (getattr(trl, job.trainer + x) for x in ("Trainer", "Config"))
    extra, settings = {}, dict(job.theirs)
    if task == "distill":
        extra, settings["teacher_model_init_kwargs"] = {"teacher_model": TEACHER}, in_fp32.copy()
    with tempfile.TemporaryDirectory() as name:
        options = config(
            output_dir=name, num_train_epochs=1, per_device_train_batch_size=8, bf16=False,
            use_cpu=True, gradient_checkpointing=False, save_strategy="no", report_to=[],
            disable_tqdm=True, model_init_kwargs=in_fp32, **settings,
        )  # fmt: skip
        kind = "SEQ_CLS" if task == "reward" else None
        lora = LoraConfig(kind, r=16, lora_alpha=32, target_modules="all-linear")
        data = Dataset.from_list(rows)
        ready = trainer(MODEL, args=options, train_dataset=data, peft_config=lora, **extra)
        started = time.perf_counter()
        ready.train()
        seconds = time.perf_counter() - started
    tokens = ready.state.num_input_tokens_seen if task == "distill" else None
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(JOBS))
    parser.add_argument("--rows", type=int, default=24)
    options = parser.parse_args()
    print(f"{'':20}  tokens  computed  seconds     TRL  ratio    GiB  TRL's")
    for task in options.tasks:
        rows = JOBS[task].rows(options.rows)
        runs = {"shared": ours(task, rows, True), "not shared": ours(task, rows, False)}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak, tokens = pool.submit(theirs, task, rows).result()
        for name, own in runs.items():
            ratio = seconds / own.seconds * own.tokens / (tokens or own.tokens)
            times = f"{own.seconds:9.1f}{seconds:8.1f}{ratio:7.2f}{own.peak:7.2f}{peak:7.2f}"
            print(f"{f'{task}, {name}':20}{own.tokens:8}{own.computed:10}{times}", flush=True)


if __name__ == "__main__":
    main()
