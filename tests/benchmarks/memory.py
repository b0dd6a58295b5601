"""Planned against measured memory on this machine's CPU, and what each policy costs in time.

python -m tests.benchmarks.memory [policies] [lengths] [nf4] [planning]
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from engine.passes.policies import NAMED_POLICIES
from tests.benchmarks import shapes
from tests.benchmarks.cpu import ENTRENAR, MODEL

MIB = 1 << 20


def write_job(folder, tokens, rows=1, steps=1, **sections):
    ids = [{"input_ids": random.Random(row).choices(range(49152), k=tokens)} for row in range(rows)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ids))
    recipe = {
        "model": MODEL,
        "data": {"train": "rows.jsonl", "max_length": tokens},
        "training": {"max_steps": steps},
        "device": "cpu",
        "output": "run",
    }
    (folder / "job.yaml").write_text(json.dumps(recipe | sections))
    return folder / "job.yaml"


def entrenar(*arguments):
    command = [ENTRENAR, *arguments, "--json", "--quiet"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def train(job):
    """The planned and the measured peak in MiB, and the quickest step's seconds."""
    summary = entrenar("train", job, "--overwrite")
    lines = (job.parent / "run/metrics.jsonl").read_text().splitlines()
    seconds = min(json.loads(line)["seconds"] for line in lines)
    return summary["planned_bytes"] / MIB, summary["peak_bytes"] / MIB, seconds


def without_activations(folder):
    """The peak of a run on two tokens, less its arena."""
    job = write_job(folder, 2)
    arena = entrenar("plan", job)["policies"]["save_all"]
    train(job)  # fills the kernel cache
    return train(job)[1] - (arena["activations_bytes"] + arena["workspace_bytes"]) / MIB


def policies(folder):
    floor, planned = without_activations(folder), entrenar("plan", write_job(folder, 2048))
    ends = (planned["policies"][name]["peak_bytes"] for name in ("save_all", "save_nothing"))
    cases = {name: name for name in NAMED_POLICIES} | {
        "halfway budget": {"memory_budget": sum(ends) // 2}
    }
    results = {name: [] for name in cases}
    for _ in range(2):  # in turns, so that a slow minute does not fall on one policy
        for name, policy in cases.items():
            results[name].append(train(write_job(folder, 2048, steps=2, checkpoint_policy=policy)))
    print(
        f"{'2,048 tokens':24}{'planned':>9}{'measured':>10}{'activations':>13}{'seconds':>9}  ratio"
    )
    fastest = {name: min(run[2] for run in runs) for name, runs in results.items()}
    for name, runs in results.items():
        plan, peak, _ = max(runs)
        timing = f"{fastest[name]:9.1f}{fastest[name] / fastest['save_all']:7.2f}"
        print(f"{name:24}{plan:9.0f}{peak:10.0f}{peak - floor:13.0f}{timing}")


def lengths(folder):
    floor = without_activations(folder)
    print(f"{'save_all, tokens':24}{'planned':>9}{'measured':>10}{'activations':>13}{'a token':>9}")
    for tokens in (1024, 2048, 4096, 8192):
        plan, peak, _ = train(write_job(folder, tokens, checkpoint_policy="save_all"))
        print(
            f"{tokens:<24}{plan:9.0f}{peak:10.0f}{peak - floor:13.0f}{(peak - floor) / tokens:9.3f}"
        )


def nf4(folder):
    model = {"path": str(shapes.save_model(folder / "1b", "1b")), "quantize": "nf4"}
    job = write_job(folder, 1024, steps=2, model=model, checkpoint_policy={"memory_budget": "3GiB"})
    print(
        "1b in NF4 under 3 GiB: planned {:.0f}, measured {:.0f}, {:.0f} s a step".format(
            *train(job)
        )
    )


def planning(folder):
    job = write_job(folder, 2048, rows=8, model=str(shapes.save_config(folder / "8b", "8b")))
    for device, memory in (("cuda", "24GiB"), ("cuda", "80GiB"), ("cpu", "36GiB")):
        seconds = []
        for _ in range(7):
            started = time.perf_counter()
            entrenar("plan", job, "--device", device, "--memory", memory)
            seconds.append(time.perf_counter() - started)
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(
            f"Planning 8b for {memory} on {device}: {statistics.median(seconds):.2f} s ({spread})"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (policies, lengths, nf4, planning)}
    with tempfile.TemporaryDirectory() as name:
        for part in sys.argv[1:] or parts:
            parts[part](Path(name))
