"""`entrenar train` beside torch.compile and Unsloth on one card, with the same weights and rows.

python -m tests.benchmarks.gpu [CASE]... [--no-peers] [--no-profile] [--folder DIR]

Peaks are the driver's figure for the whole card, on both sides. The loss and the gradient's norm
are the first step's. The cases `tiny` and `tiny-compile` try the benchmark itself, and need no GPU.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.benchmarks import shapes
from tests.gpu import figures

ROWS, LENGTH, TINY_LENGTH, UNTIMED_STEPS = 4, 2048, 32, 3
STEPS = {"tiny": 6, "135m": 120, "1b": 48, "8b": 14}
UNEVEN_TIMES = 8  # as many steps, since each size of pack is bound and captured once
ENTRENAR = [sys.executable, "-m", "entrenar_cli"]


class Case(NamedTuple):
    shape: str
    peer: str  # of peer_gpu.py; or "ours", on full rows
    target: float | None  # the ratio of tokens a second
    within_peers_peak: bool = False


CASES = {
    "135m": Case("135m", "graph", 1.4),
    "1b": Case("1b", "compile", 1.25),
    "8b": Case("8b", "compile", 1.15),
    "1b-uneven": Case("1b", "ours", 1.0),
    "1b-budget": Case("1b", "unsloth", 1.2, within_peers_peak=True),
    "8b-budget": Case("8b", "unsloth", 1.15, within_peers_peak=True),
    "8b-nf4-budget": Case("8b", "qlora", 1.1, within_peers_peak=True),
    "8b-nf4": Case("8b", "qlora", 1.5),
    "tiny": Case("tiny", "eager", None),
    "tiny-compile": Case("tiny", "compile", None),
}


class MeasurementError(Exception):
    pass


class Measured(NamedTuple):
    tokens_per_second: float
    first_step: float  # seconds from launch to its end
    loss: float
    grad_norm: float
    peak_mib: int
    fallbacks: dict | None = None

    def __str__(self):
        return (
            f"{self.tokens_per_second:9,.0f} tok/s{self.peak_mib / 1024:6.1f} GiB  first step "
            f"{self.first_step:5.1f} s  loss {self.loss:.3f}  norm {self.grad_norm:.3f}"
        )


def watched(command, device, is_begun=lambda: False, **environment):
    """Its standard output, the card's peak in MiB, and when `is_begun` first held."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-lms", "50"]
    query += ["-i", os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]]
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as samples:
        sampler = subprocess.Popen(query if device == "cuda" else ["true"], stdout=samples)
        command, begun = list(map(str, command)), None
        process = subprocess.Popen(command, stdout=output, env=os.environ | environment)
        while process.poll() is None:
            time.sleep(0.02)
            begun = begun or (time.time() if is_begun() else None)
        sampler.terminate(), sampler.wait()
        if process.returncode:
            raise MeasurementError(f"status {process.returncode} from {' '.join(command)}")
        output.seek(0), samples.seek(0)
        return output.read(), max(map(int, samples.read().split()), default=0), begun or time.time()


class Bench:
    def __init__(self, folder, shape):
        self.folder, self.shape, self.model = folder, shape, folder / shape
        self.device = "cpu" if shape == "tiny" else "cuda"
        self.length = TINY_LENGTH if shape == "tiny" else LENGTH
        self.peer = cache(self._peer)
        if not (self.model / "tokenizer.json").exists():
            from tests.support.models import save_tokenizer  # Unsloth insists on one

            shutil.rmtree(self.model, ignore_errors=True)  # what a run that was cut off left
            save_tokenizer(shapes.save_model(self.model, shape))

    def rows(self, uneven):
        """Uneven ones have 50 to 2,000 tokens, whose last third is trained."""
        random, path = np.random.default_rng(0), self.folder / f"{self.shape}-{uneven}.jsonl"
        vocabulary = json.loads((self.model / "config.json").read_text())["vocab_size"]
        with path.open("w") as file:
            for _ in range(STEPS[self.shape] * ROWS * (2 * UNEVEN_TIMES if uneven else 1)):
                length = random.integers(50, 2001) if uneven else self.length
                ids, untrained = random.integers(10, vocabulary, length).tolist(), 2 * length // 3
                labels = [-100] * untrained + ids[untrained:] if uneven else ids
                print(json.dumps({"input_ids": ids, "labels": labels}), file=file)
        return path

    def recipe(self, uneven=False, nf4=False, budget_mib=None):
        document = {
            "model": {"path": str(self.model), "quantize": "nf4" if nf4 else "none"},
            "data": {"train": str(self.rows(uneven)), "shuffle": False},
            "optimizer": {"lr": 1e-4, "schedule": "constant", "warmup_steps": 0},
            "training": {"batch_size": ROWS * (1 + uneven)},
            "checkpoint_policy": {"memory_budget": budget_mib << 20} if budget_mib else "auto",
            "precision": "bf16",
            "device": self.device,
        }
        (self.folder / "job.yaml").write_text(json.dumps(document))
        return self.folder / "job.yaml"

    def warm(self, recipe):
        watched([*ENTRENAR, "train", recipe, "--warm", "--quiet"], self.device)

    def ours(self, recipe, **environment):
        with tempfile.TemporaryDirectory(dir=self.folder) as run:
            command = [*ENTRENAR, "train", recipe, "-o", run, "--quiet"]
            log, launched = Path(run, "metrics.jsonl"), time.time()
            _, peak, begun = watched(
                command, self.device, lambda: log.exists() and log.stat().st_size, **environment
            )
            steps = list(map(json.loads, log.read_text().splitlines()))
            fallbacks = json.loads(Path(run, "summary.json").read_text()).get("fallbacks")
        tokens, seconds = np.sum([[x["tokens"], x["seconds"]] for x in steps[UNTIMED_STEPS:]], 0)
        first = steps[0]
        rate, wait = tokens / seconds, begun - launched
        return Measured(rate, wait, first["loss"], first["grad_norm"], peak, fallbacks)

    def _peer(self, name):
        if name == "ours":
            return self.ours(self.recipe())
        script, launched = Path(__file__).with_name("peer_gpu.py"), time.time()
        command = [sys.executable, "-P", script, self.model, self.rows(False), ROWS, self.device]
        output, peak, _ = watched([*command, name], self.device)
        rate, begun, loss, norm = json.loads(output.splitlines()[-1])
        return Measured(rate, begun - launched, loss, norm, peak)


def report(case, side, measured):
    print(f"  {side:12}{measured}", flush=True)
    figures.record(f"{case} {side}", measured._asdict())
    return measured


def compare(name, bench, with_peer, with_profile):
    """Ours goes first unless the peer sets its budget, so that a failing peer costs no figure."""
    case, budget = CASES[name], None
    print(name, flush=True)
    if case.within_peers_peak and not (budget := bench.peer(case.peer).peak_mib):
        raise MeasurementError("nvidia-smi gave no peak for the peer")
    recipe = bench.recipe(case.peer == "ours", case.peer == "qlora", budget)
    bench.warm(recipe)
    ours = report(name, "entrenar", bench.ours(recipe))
    if name in ("1b", "tiny"):
        with tempfile.TemporaryDirectory() as empty:
            report(name, "cold cache", bench.ours(recipe, ENTRENAR_CACHE=empty))
    if with_profile and bench.device == "cuda":
        subprocess.run([sys.executable, "-m", "tests.benchmarks.gpu_kernels", recipe], check=True)
    if with_peer or budget:
        peer = report(name, case.peer, bench.peer(case.peer))
        ratio = ours.tokens_per_second / peer.tokens_per_second
        print(f"  ratio {ratio:.3f}, for a target of {case.target}", flush=True)
        figures.record(f"{name} ratio", {"measured": ratio, "target": case.target})
    if ours.fallbacks:
        raise MeasurementError(f"these kernels fell back: {ours.fallbacks}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"of {', '.join(CASES)}; by default the first four"
    )
    parser.add_argument(
        "--no-peers", dest="peers", action="store_false", help="but for those that set a budget"
    )
    parser.add_argument(
        "--no-profile", dest="profile", action="store_false", help="leaves out the time by kernel"
    )
    parser.add_argument("--folder", type=Path, help="keeps the models for the next time")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.folder or Path(scratch)).resolve()).mkdir(exist_ok=True)
        bench, failed = cache(lambda shape: Bench(folder, shape)), []
        for name in options.cases or list(CASES)[:4]:
            try:
                compare(name, bench(CASES[name].shape), options.peers, options.profile)
            except (MeasurementError, subprocess.CalledProcessError) as error:
                print(f"  failed: {error}", flush=True)
                failed.append(name)
    if failed:
        sys.exit(f"these cases failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
