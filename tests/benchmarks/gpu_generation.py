"""Greedy generation for one prompt in bf16, as a share of the card's memory bandwidth.

python -m tests.benchmarks.gpu_generation [1b | tiny] [--folder DIR]

A token counts as one read of the weights. The rate is the median of three answers, each timed from
its eighth token, by when the prompt is read and the graph captured. `tiny` tries the benchmark
itself, and needs no GPU.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from engine.generation.sampling import SamplingParams
from engine.generation.scheduler import generate
from engine.graph.dtypes import bfloat16
from engine.models.pretrained import PretrainedModel
from engine.runtime.devices import open_device
from tests.benchmarks.gpu import Bench
from tests.gpu import figures

PROMPT, UNTIMED, TIMED, TARGET = 32, 8, 256, 0.5
MEMORY_KILOHERTZ, BUS_BITS = 36, 37  # cudaDeviceAttr's values


def bandwidth():
    """In bytes a second. The bus carries data on both edges of the clock."""
    from cupy.cuda import runtime

    kilohertz, bits = (runtime.deviceGetAttribute(x, 0) for x in (MEMORY_KILOHERTZ, BUS_BITS))
    return 2 * 1000 * kilohertz * bits / 8


def tokens_per_second(model, backend):
    prompt, sampling = list(range(10, 10 + PROMPT)), SamplingParams(UNTIMED + TIMED, stop_ids=[])
    times = [time.perf_counter() for _ in generate(model, backend, [prompt], sampling)]
    return TIMED / (times[-1] - times[-1 - TIMED])


def measure(bench):
    backend = open_device(bench.device)
    model = PretrainedModel.open(str(bench.model)).load(backend, bfloat16)
    weights = sum(bfloat16.itemsize * np.prod(x.shape) for x in model.slots().values())
    rate = np.median([tokens_per_second(model, backend) for _ in range(3)])
    print(f"{rate:,.0f} tok/s x {weights:,} bytes of weights = {rate * weights / 1e9:,.2f} GB/s")
    figures.record("tokens_per_second", rate)
    if bench.device == "cuda":
        share = rate * weights / (peak := bandwidth())
        print(f"{share:.3f} of the card's {peak / 1e9:,.0f} GB/s, for a target of {TARGET}")
        figures.record("share of bandwidth", {"measured": share, "target": TARGET})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", choices=["1b", "tiny"], default="1b")
    parser.add_argument("--folder", type=Path, help="keeps the model for the next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.folder or Path(scratch)).resolve()).mkdir(exist_ok=True)
        measure(Bench(folder, options.shape))


if __name__ == "__main__":
    main()
