"""A WebGPU adapter's fp32 matmul beside PyTorch's, and its training beside the CPU back end's.

python -m tests.benchmarks.webgpu [--device webgpu] [--size 1024] [--steps 3]

PyTorch runs cuBLAS, without TF32, where it has a GPU, and otherwise on the CPU.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import engine
from engine.graph.graph import trace
from engine.runtime.devices import open_device
from engine.runtime.program import Program
from tests.benchmarks.cpu import ENTRENAR

RECIPE = Path(__file__).parents[2] / "recipes/smart-home.yaml"
SECONDS = 2  # for which each product is repeated


def rate(multiply, wait, size):
    """In GFLOP/s."""
    repeats, seconds = 1, 0
    while seconds < SECONDS:
        repeats *= 2
        wait()
        started = time.perf_counter()
        for _ in range(repeats):
            multiply()
        wait()
        seconds = time.perf_counter() - started
    return 2e-9 * size**3 * repeats / seconds


def products(device, size):
    backend, values = open_device(device), np.ones((size, size), np.float32)
    a, b, marker = (engine.tensor(x, device=device) for x in (values, values, values[0, :1]))
    program = Program.standalone(trace(lambda: [a @ b.mT], []), backend)
    program()
    ours = rate(lambda: program.run([]), marker.numpy, size)
    peer = torch.tensor(values, device="cuda" if torch.cuda.is_available() else "cpu")
    theirs = rate(lambda: peer @ peer.mT, lambda: peer[0, 0].item(), size)
    print(f"{backend.title}: {ours:.1f} GFLOP/s; PyTorch on {peer.device}: {theirs:.1f}")


def training(device, steps):
    """The losses, and the tokens a second after the first step."""
    with tempfile.TemporaryDirectory() as folder:
        command = [ENTRENAR, "train", RECIPE, "-o", folder, "--device", device, "--quiet"]
        command += ["--set", f"training.max_steps={steps}", "--set", "data.val=null"]
        subprocess.run([*command, "--set", "optimizer.warmup_steps=0"], check=True)
        lines = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
    tokens, seconds = (sum(line[key] for line in lines[1:]) for key in ("tokens", "seconds"))
    return np.array([line["loss"] for line in lines]), tokens / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="webgpu")
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    products(options.device, options.size)
    (ours, speed), (theirs, cpu) = (training(x, options.steps) for x in (options.device, "cpu"))
    print(f"{speed:.1f} tokens a second, and {cpu:.1f} on the CPU back end")
    print(f"The losses differ by at most {abs(ours - theirs).max():.1e}")


if __name__ == "__main__":
    main()
