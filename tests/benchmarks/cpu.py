"""entrenar beside TRL on this machine's CPU, on the same job and measured from outside alike.

python -m tests.benchmarks.cpu DATA.jsonl [--steps 12]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENTRENAR = Path(sys.executable).with_name("entrenar")
UNTIMED_STEPS = 2


class Measured(NamedTuple):
    first_step: float  # seconds from launch to its end
    tokens_per_second: float
    peak_gib: float


def measure(command, output, **environment):
    """Runs a command that adds a line to output/metrics.jsonl as each step ends."""
    metrics, ends = output / "metrics.jsonl", []
    started = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), stdout=sys.stderr, env=os.environ | environment
    )
    finished = False
    while not finished:
        time.sleep(0.05)
        finished, status, usage = os.wait4(process.pid, os.WNOHANG)
        lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        ends += [time.perf_counter() - started] * (len(lines) - len(ends))
    if status:
        sys.exit(f"{command[0]} failed")
    tokens = sum(json.loads(line)["tokens"] for line in lines[UNTIMED_STEPS:])
    rate = tokens and tokens / (ends[-1] - ends[UNTIMED_STEPS - 1])
    return Measured(ends[0], rate, usage.ru_maxrss / 2**20)


def help_seconds():
    def once():
        started = time.perf_counter()
        subprocess.run([ENTRENAR, "--help"], stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - started

    return sorted(once() for _ in range(9))[4]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="rows of messages")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    if options.steps <= UNTIMED_STEPS:
        parser.error(f"the first {UNTIMED_STEPS} steps are not timed")

    with tempfile.TemporaryDirectory() as name:
        folder, data = Path(name), options.data.resolve()
        recipe = {
            "model": MODEL,
            "data": {"train": str(data)},
            "optimizer": {"lr": 1e-3, "schedule": "constant", "warmup_steps": 0},
            "device": "cpu",
        }
        (folder / "job.yaml").write_text(json.dumps(recipe))

        def ours(run, steps, share=True):
            command = [ENTRENAR, "train", folder / "job.yaml", "-o", folder / run]
            command += ["--set", f"training.max_steps={steps}"]
            command += ["--set", f"training.share_prefixes={json.dumps(share)}"]
            return measure(command, folder / run, ENTRENAR_CACHE=str(folder / "kernels"))

        download = [ENTRENAR, "generate", MODEL, "Hi", "--max-new-tokens=1"]
        subprocess.run(download, check=True)
        cold, warm = ours("cold", 1), ours("warm", options.steps)
        apart = ours("apart", options.steps, share=False)
        peer = Path(__file__).with_name("peer_trl.py")
        trl = measure(
            [sys.executable, peer, MODEL, data, options.steps, folder / "trl"], folder / "trl"
        )

    print(f"\n{'':28}{'entrenar':>10}{'TRL':>10}{'ratio':>10}")
    for label, a, b in (
        ("Tokens a second", warm.tokens_per_second, trl.tokens_per_second),
        ("  without shared prefixes", apart.tokens_per_second, trl.tokens_per_second),
        ("Peak RSS, GiB", warm.peak_gib, trl.peak_gib),
        ("Launch to step 1's end, s", warm.first_step, trl.first_step),
        ("  with a cold kernel cache", cold.first_step, trl.first_step),
    ):
        print(f"{label:28}{a:10.2f}{b:10.2f}{a / b:10.2f}")
    print(f"{'--help, s':28}{help_seconds():10.2f}")


if __name__ == "__main__":
    main()
