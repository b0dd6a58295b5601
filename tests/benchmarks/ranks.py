"""Two ranks on one core each, beside one rank on one core, in turns.

python -m tests.benchmarks.ranks DATA.jsonl [--steps 12] [--rounds 5] [--set KEY=VALUE]...

Two unrelated runs at once show what the machine itself allows.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.cpu import ENTRENAR, MODEL, UNTIMED_STEPS
from tests.support.ranks import MPIEXEC


def tokens_per_second(commands, folder):
    """Of them all together. Each is given as what precedes `entrenar`, and what follows it."""
    runs = [folder / f"run-{number}" for number in range(len(commands))]
    processes = [
        subprocess.Popen(
            [*before, ENTRENAR, *after, "-o", run, "--overwrite", "--quiet"],
            stdout=subprocess.DEVNULL,
        )
        for (before, after), run in zip(commands, runs, strict=True)
    ]
    assert {process.wait() for process in processes} == {0}
    rate = 0
    for run in runs:
        lines = (run / "metrics.jsonl").read_text().splitlines()[UNTIMED_STEPS:]
        tokens, seconds = np.sum([[x["tokens"], x["seconds"]] for x in map(json.loads, lines)], 0)
        rate += tokens / seconds
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="rows of messages")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    first, second = (["taskset", "-c", str(x)] for x in sorted(os.sched_getaffinity(0))[:2])

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recipe = {"model": MODEL, "data": {"train": str(options.data.resolve())}, "device": "cpu"}
        recipe["training"] = {"max_steps": options.steps}
        (folder / "job.yaml").write_text(json.dumps(recipe))
        train = ["train", folder / "job.yaml", *(f"--set={x}" for x in options.set)]
        binding = f"user:{first[-1]},{second[-1]}"
        cases = {
            "one rank": [(first, train)],
            "two ranks": [([MPIEXEC, "-n", "2", "-bind-to", binding], train)],
            "two runs": [(first, train), (second, train)],
        }
        print(*(f"{name:>16}" for name in cases), " (tokens a second, and the ratio)")
        rounds = []
        for _ in range(options.rounds):
            rounds.append(rates := [tokens_per_second(x, folder) for x in cases.values()])
            print(*(f"{rate:10.1f}{rate / rates[0]:6.2f}" for rate in rates), flush=True)
    ratios = np.median(rounds / np.array(rounds)[:, :1], 0)
    print(*map("{:10.1f}{:6.2f}".format, np.median(rounds, 0), ratios), " (medians)")


if __name__ == "__main__":
    main()
