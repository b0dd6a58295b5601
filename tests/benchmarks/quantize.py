"""entrenar quantize beside llama-quantize: each type's size, error and time.

python -m tests.benchmarks.quantize [MODEL_FOLDER | 1b] [--types q4_k_m q8_0] [--repeats 3]
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from engine.formats.gguf.container import GgufFile
from engine.quantize.gguf_types import MAIN_TYPES
from tests.benchmarks import shapes
from tests.benchmarks.cpu import ENTRENAR, MODEL
from tests.benchmarks.timing import race
from tests.support.peers import find

ROWS = 512  # of each tensor, over which the error is measured


def error(path, source):
    """Relative to the length of all those rows."""
    file, squares = GgufFile(path), np.zeros(2)
    for name, (height, *_) in source.shapes.items():
        exact, stored = (x.rows(name, 0, min(height, ROWS)).astype("f8") for x in (source, file))
        squares += [np.square(stored - exact).sum(), np.square(exact).sum()]
    return np.sqrt(squares[0] / squares[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="by default SmolLM2-135M-Instruct")
    parser.add_argument("--types", nargs="+", default=list(MAIN_TYPES))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    peer = find("llama-quantize") or sys.exit("llama.cpp is missing; run make peers")
    smollm2 = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    with tempfile.TemporaryDirectory() as work:
        model, whole, ours, theirs = (Path(work, x) for x in ("model", "whole", "ours", "theirs"))
        if options.model in shapes.SHAPES:
            shapes.save_model(model, options.model)
            for file in smollm2.glob("tokenizer*.json"):
                shutil.copy(file, model)
        else:
            model = options.model or smollm2
        command = [ENTRENAR, "quantize", model, "--device", "cpu", "--overwrite"]
        race({whole: [*command, "-o", whole, "--type", "bf16"]}, 1)
        print("type      size   error   seconds  llama-quantize  peak MiB  llama-quantize")
        for kind in options.types:
            commands = {
                ours: [*command, "-o", ours, "--type", kind],
                theirs: [peer, whole, theirs, kind],
            }
            a, b = race(commands, options.repeats)
            errors = [error(path, GgufFile(whole)) for path in commands]
            print(
                f"{kind:<7} {ours.stat().st_size / theirs.stat().st_size:6.4f} "
                f"{errors[0] / errors[1] if any(errors) else 1:7.4f} {a.seconds:9.2f} "
                f"{b.seconds:15.2f} {a.peak_mib:9.0f} {b.peak_mib:15.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
