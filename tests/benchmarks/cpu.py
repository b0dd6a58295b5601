"""entrenar beside its peers on this machine's CPU, on the same job and measured from outside alike.

python -m tests.benchmarks.cpu DATA.jsonl [--model MODEL] [--steps 12] [--rounds 3] [--only SIDE...]

The sides take turns, and each figure is the median of its rounds. `--baseline` adds the entrenar
of another checkout.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.benchmarks.matmul_peak import peak_flops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENTRENAR = Path(sys.executable).with_name("entrenar")
UNTIMED_STEPS = 2
UNSHARED, INT8 = "training.share_prefixes=false", "model.quantize=int8"
SETTINGS = {
    "default": [],
    "int8": [INT8],
    "unshared": [UNSHARED],
    "unshared-int8": [UNSHARED, INT8],
}
PEERS = {"trl": "peer_trl.py", "torch.compile": "peer_compiled.py"}


class Measured(NamedTuple):
    first_step: float  # seconds from launch to its end
    tokens_per_second: float
    peak_gib: float


def measure(command, output, **environment):
    """Runs a command that adds a line to output/metrics.jsonl as each step ends."""
    shutil.rmtree(output, ignore_errors=True)
    metrics, ends = output / "metrics.jsonl", []
    started = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), stdout=sys.stderr, env=os.environ | environment, cwd=output.parent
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


def write_recipe(folder, model, data):
    recipe = {
        "model": {"path": model},
        "data": {"train": str(data.resolve())},
        "optimizer": {"lr": 1e-3, "schedule": "constant", "warmup_steps": 0},
        "device": "cpu",
    }
    (path := folder / "job.yaml").write_text(json.dumps(recipe))
    return path


def flops_per_token(model, run):
    """Counts the matmuls of both passes: frozen, LoRA's, the head's and attention's."""
    from engine.models.pretrained import PretrainedModel

    config, rank = PretrainedModel.peek(model).config, 16
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    tokens, trained = (sum(x[key] for x in steps) for key in ("tokens", "trained_tokens"))
    hidden, inner = config.hidden_size, config.intermediate_size
    q, kv = (heads * config.head_dim for heads in (config.num_heads, config.num_kv_heads))
    shapes = [(hidden, q), (hidden, kv)] * 2 + [(hidden, inner)] * 3
    linear = sum(4 * a * b + 6 * rank * (a + b) for a, b in shapes)
    attention = 6 * q * tokens / (8 * len(steps))
    head = 4 * hidden * config.vocab_size * trained / tokens
    return config.num_layers * (linear + attention) + head


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="rows of messages")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", choices=[*SETTINGS, *PEERS], default=[*SETTINGS, *PEERS]
    )
    parser.add_argument("--baseline", type=Path, help="a checkout, run without shared prefixes")
    options = parser.parse_args()
    if options.steps <= UNTIMED_STEPS:
        parser.error(f"the first {UNTIMED_STEPS} steps are not timed")

    with tempfile.TemporaryDirectory() as name:
        folder, data = Path(name), options.data.resolve()
        recipe = write_recipe(folder, options.model, data)

        def run(side, steps):
            output = folder / side
            if side in PEERS:
                peer = Path(__file__).with_name(PEERS[side])
                return measure([sys.executable, peer, options.model, data, steps, output], output)
            settings = [f"training.max_steps={steps}", *SETTINGS.get(side, [UNSHARED])]
            command = [ENTRENAR, "train", recipe, "-o", output, *(f"--set={x}" for x in settings)]
            checkout = {} if side in SETTINGS else {"PYTHONPATH": str(options.baseline.resolve())}
            return measure(command, output, ENTRENAR_CACHE=str(folder / "kernels"), **checkout)

        subprocess.run(
            [ENTRENAR, "generate", options.model, "Hi", "--max-new-tokens=1"], check=True
        )
        sides = [*options.only, *["baseline"] * bool(options.baseline)]
        cold = run(sides[0], UNTIMED_STEPS + 1).first_step
        for side in (x for x in sides[1:] if x not in PEERS):
            run(side, UNTIMED_STEPS + 1)  # which compiles its kernels
        rounds = [[run(side, options.steps) for side in sides] for _ in range(options.rounds)]
        flops = flops_per_token(options.model, folder / sides[0])

    peak = peak_flops()
    print(f"\n{'':14}{'tokens/s':>9}{'range':>13}{'of peak':>9}{'peak GiB':>10}{'step 1 at':>11}")
    for side, runs in zip(sides, zip(*rounds, strict=True), strict=True):
        first_step, rate, memory = map(median, zip(*runs, strict=True))
        rates = [x.tokens_per_second for x in runs]
        spread, share = f"{min(rates):.0f} to {max(rates):.0f}", rate * flops / peak
        print(f"{side:14}{rate:9.0f}{spread:>13}{share:9.0%}{memory:10.2f}{first_step:9.1f} s")
    print(
        f"The float32 peak is {peak / 1e9:.0f} GFLOP/s, and a token takes {flops / 1e6:.0f} MFLOP."
    )
    print(
        f"With no kernel cached, step 1 ends at {cold:.1f} s. --help takes {help_seconds():.2f} s."
    )


if __name__ == "__main__":
    main()
