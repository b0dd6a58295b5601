"""What `lr: auto` gains over the baseline, beside a sweep of five rates.

python -m tests.benchmarks.learning_rates DATA [--only JOB...] [--quantize int8]

DATA is a folder with wikisql-{train,valid}.jsonl, banking77-{train,test}.csv and
stsb-en-{train,dev}.csv.
"""

import argparse
import json
import random
import re
import tempfile
from pathlib import Path

import entrenar

MODEL = "HuggingFaceTB/SmolLM2-{}-Instruct"
MINILM, STSB_ROWS = "sentence-transformers/all-MiniLM-L6-v2", {"train": 1500, "dev": 750}
LORA_RATES = [2e-4, 5e-4, 1e-3, 2e-3, 4e-3]
FULL_RATES = [2e-5, 5e-5, 1e-4, 3e-4, 1e-3]
DPO_RATES = [5e-6, 3e-5, 1e-4, 3e-4, 1e-3]
LOWER_IS_BETTER = ("eval_loss", "chosen_loss")


def wikisql(data, size, rows=320):
    train = {"path": data / "wikisql-train.jsonl", "sample": rows}
    return {
        "model": {"path": MODEL.format(size)},
        "data": {"train": train, "val": data / "wikisql-valid.jsonl"},
        "eval": {"metrics": ["exact_match"], "max_new_tokens": 64},
    }


def banking77(data, size):
    train = {"path": data / "banking77-train.csv", "sample": 1500}
    val = {"path": data / "banking77-test.csv", "sample": 600}
    return {
        "model": {"path": MODEL.format(size)},
        "task": "classify",
        "data": {"train": train, "val": val, "columns": {"label": "category"}},
    }


def full(data, size):
    return wikisql(data, size, rows=160) | {"lora": False, "eval": {}}


def preferences(data, size):
    """Pairs of a right query and one that selects another of the table's columns."""

    def pairs(name, count):
        choose, lines = random.Random(0), (data / name).read_text().splitlines()
        for line in choose.sample(lines, len(lines)):
            question, answer = (x["content"] for x in json.loads(line)["messages"])
            columns = re.search("columns: (.*)", question)[1].split(", ")
            selected = answer.partition(" FROM ")[0]
            right = max((x for x in columns if x in selected), key=len, default=None)
            if right and (count := count - 1) >= 0:
                wrong = choose.choice([x for x in columns if x != right])
                rejected = answer.replace(right, wrong, 1)
                yield {"prompt": question, "chosen": answer, "rejected": rejected}

    rows = {
        "train": [*pairs("wikisql-train.jsonl", 200)],
        "val": [*pairs("wikisql-valid.jsonl", 60)],
    }
    return {"model": {"path": MODEL.format(size)}, "task": "dpo", "data": rows}


def similarity(data, loss):
    train, val = ({"path": data / f"stsb-en-{x}.csv", "sample": n} for x, n in STSB_ROWS.items())
    task = {"name": "embed", "loss": loss, "max_score": 5}
    rows = {"train": train, "val": val, "header": ["text", "text_pair", "label"]}
    return {"model": {"path": MINILM}, "task": task, "data": rows}


def search(data, weights):
    """Each question is to find the name of its category."""
    recipe = banking77(data, "") | {"model": {"path": MINILM}, "task": "embed"}
    recipe["data"]["columns"] = {"anchor": "text", "positive": "category"}
    return recipe | ({"lora": False} if weights == "full" else {})


JOBS = {
    "wikisql-135M": (wikisql, LORA_RATES),
    "banking77-135M": (banking77, LORA_RATES),
    "dpo-135M": (preferences, DPO_RATES),
    "full-135M": (full, FULL_RATES),
    "banking77-360M": (banking77, LORA_RATES),
    "wikisql-360M": (wikisql, LORA_RATES),
    "search-lora": (search, LORA_RATES),
    "search-full": (search, FULL_RATES),
    "similarity-cosine": (similarity, LORA_RATES),
    "similarity-cosent": (similarity, LORA_RATES),
}


def measure(name, data, quantize, folder):
    make, rates = JOBS[name]
    recipe = make(data, name.rpartition("-")[2])
    recipe["model"]["quantize"] = quantize if recipe.get("lora", True) else "none"
    result = entrenar.sweep(recipe, {"optimizer.lr": [*rates, "auto"]}, folder)
    runs, baseline = result["runs"], result["baseline"]
    if make is preferences:  # a rate that wins the preference may cost the chosen answers
        baseline["chosen_loss"] = entrenar.evaluate(recipe["model"]["path"], recipe=recipe)["loss"]
        for run in (x for x in runs if x["metrics"]):
            run["metrics"]["chosen_loss"] = entrenar.evaluate(run["output"])["loss"]
    chosen = json.loads(Path(runs[-1]["output"], "summary.json").read_text())["settings"]
    print(f"{name}: rates {rates}, and auto, which is {chosen['optimizer.lr']}")
    for metric, start in baseline.items():
        values = [run["metrics"].get(metric, start) for run in runs]
        *gains, own = ((x - start) * (-1 if metric in LOWER_IS_BETTER else 1) for x in values)
        listed = " ".join(f"{x:.3f}" for x in values)
        print(
            f"  {metric}: baseline {start:.3f}; {listed}; share {own / max(gains):.2f}", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--quantize", choices=["none", "int8"], default="none")
    options = parser.parse_args()
    for job in options.only:
        with tempfile.TemporaryDirectory() as place:
            measure(job, options.data, options.quantize, Path(place))
