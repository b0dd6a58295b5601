"""entrenar beside its peers on this machine's CPU, on the same job and measured from outside alike.

python -m tests.benchmarks.cpu DATA.jsonl [--model MODEL] [--steps 12] [--rounds 3] [--only SIDE...]

In each round the sides take turns step by step, so that they meet the same changes in the machine's
speed. Each figure is the median of the rounds. `--baseline` adds the entrenar of another checkout.
"""

import argparse
import json
import os
import shutil
import signal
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


class Side:
    """A command that adds a line to output/metrics.jsonl as each step ends, and is then paused."""

    def __init__(self, command, output, **environment):
        shutil.rmtree(output, ignore_errors=True)
        self.metrics, self.lines, self.usage = output / "metrics.jsonl", [], None
        self.clock, self.ends = 0, []  # in the seconds for which it has run
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdout=sys.stderr,
            env=os.environ | environment,
            cwd=output.parent,
        )
        os.kill(self.process.pid, signal.SIGSTOP)

    def take_turn(self):
        started, pid = time.perf_counter(), self.process.pid
        os.kill(pid, signal.SIGCONT)
        while len(self.lines) == len(self.ends) and not self.usage:
            time.sleep(0.01)
            ended, status, usage = os.wait4(pid, os.WNOHANG)
            if status:
                sys.exit(f"{self.process.args} failed")
            self.usage = usage if ended else None
            self.lines = self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []
        if not self.usage:
            os.kill(pid, signal.SIGSTOP)
        self.clock += time.perf_counter() - started
        self.ends += [self.clock] * (len(self.lines) - len(self.ends))

    def measured(self):
        tokens = sum(json.loads(line)["tokens"] for line in self.lines[UNTIMED_STEPS:])
        rate = tokens and tokens / (self.ends[-1] - self.ends[UNTIMED_STEPS - 1])
        return Measured(self.ends[0], rate, self.usage.ru_maxrss / 2**20)


def measure(sides):
    try:
        while running := [side for side in sides if not side.usage]:
            for side in running:
                side.take_turn()
    finally:
        for side in sides:
            side.process.kill()
    return [side.measured() for side in sides]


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
    from engine.models.loading import meta_model
    from engine.models.pretrained import PretrainedModel
    from engine.nn.grouped_linear import grouped_linears
    from engine.nn.linear import fused_linears

    config, rank = PretrainedModel.peek(model).config, 16
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    tokens, trained = (sum(x[key] for x in steps) for key in ("tokens", "trained_tokens"))
    meta = meta_model(config)
    shapes = [(x.in_features, n) for _, x in fused_linears(meta) for n in x.parts.values()]
    linear = sum(4 * a * b + 6 * rank * (a + b) for a, b in shapes)
    for x in grouped_linears(meta).values():
        a, b = x.in_features, x.out_features
        linear += 4 * a * b * config.moe.top_k + 6 * rank * (a + b)
    pairs = sum(layer.mixer.flops_per_pair for layer in meta.model.layers)
    head = 4 * config.hidden_size * config.vocab_size * trained / tokens
    return linear + 1.5 * pairs * tokens / (8 * len(steps)) + head


def random_model(folder, shape, layers):
    """With SmolLM2's tokenizer and chat template."""
    from engine.models.pretrained import PretrainedModel
    from tests.benchmarks import shapes

    PretrainedModel.peek(MODEL).tokenizer.copy_to(shapes.save_model(folder, shape, layers))
    return str(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="rows of messages")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--shape", help="of shapes.py, for a model with random weights")
    parser.add_argument("--layers", type=int, help="of that model, if a peer needs fewer to fit")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", choices=[*SETTINGS, *PEERS], default=[*SETTINGS, *PEERS]
    )
    parser.add_argument("--baseline", type=Path, help="a checkout, run without shared prefixes")
    parser.add_argument("--cold", action="store_true", help="also launch with no kernel cached")
    options = parser.parse_args()
    if options.steps <= UNTIMED_STEPS:
        parser.error(f"the first {UNTIMED_STEPS} steps are not timed")

    with tempfile.TemporaryDirectory() as name:
        folder, data = Path(name), options.data.resolve()
        if options.shape:
            options.model = random_model(folder / "model", options.shape, options.layers)
        recipe = write_recipe(folder, options.model, data)

        def start(side, steps, **variables):
            output = folder / side
            if side in PEERS:
                peer = Path(__file__).with_name(PEERS[side])
                return Side([sys.executable, peer, options.model, data, steps, output], output)
            settings = [f"training.max_steps={steps}", *SETTINGS.get(side, [UNSHARED])]
            command = [ENTRENAR, "train", recipe, "-o", output, *(f"--set={x}" for x in settings)]
            if side == "baseline":
                variables["PYTHONPATH"] = str(options.baseline.resolve())
            return Side(command, output, **variables)

        sides = [*options.only, *["baseline"] * bool(options.baseline)]
        measure([start(side, 1) for side in sides if side not in PEERS])  # fills the caches
        rounds = [measure([start(x, options.steps) for x in sides]) for _ in range(options.rounds)]
        flops = flops_per_token(options.model, folder / sides[0])
        if options.cold:
            (cold,) = measure([start(sides[0], 1, ENTRENAR_CACHE=str(folder / "cache"))])
            print(f"With no kernel cached, step 1 ends at {cold.first_step:.1f} s.")

    peak = peak_flops()
    print(f"{'':14}{'tokens/s':>9}{'of peak':>9}{'peak GiB':>10}{'step 1 at':>11}  to {sides[-1]}")
    for number, side in enumerate(sides):
        first_step, rate, memory = map(median, zip(*(x[number] for x in rounds), strict=True))
        ratios = [x[number].tokens_per_second / x[-1].tokens_per_second for x in rounds]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        share = rate * flops / peak
        print(f"{side:14}{rate:9.0f}{share:9.0%}{memory:10.2f}{first_step:9.1f} s  {spread}")
    print(f"The fp32 peak is {peak / 1e9:.0f} GFLOP/s, and a token takes {flops / 1e6:.0f} MFLOP.")
    print(f"--help takes {help_seconds():.2f} s.")


if __name__ == "__main__":
    main()
