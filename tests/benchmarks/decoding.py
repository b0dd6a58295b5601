"""Greedy decoding beside llama.cpp on this machine's CPU, with 16-bit and with 8-bit weights.

python -m tests.benchmarks.decoding LLAMA_BATCHED_BENCH [--model MODEL]

Build that program for this CPU: conda-forge's may be built for any x86-64, and far slower.
Both sides decode 64 tokens after prompts of 32, which are not timed, and take turns three times.
llama.cpp's side feeds fixed tokens, where entrenar's also picks each from the logits.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import entrenar
from engine.generation.sampling import SamplingParams
from engine.generation.scheduler import generate
from engine.graph import dtypes
from engine.host.resources import worker_count
from engine.models.language_model import LanguageModel
from engine.models.loading import load_weights
from engine.models.pretrained import PretrainedModel
from engine.models.weight_formats.choosing import choose_formats
from engine.runtime.devices import open_device
from tests.benchmarks.cpu import MODEL

PROMPT, NEW, BATCHES = 32, 64, (1, 16)
UNTIMED = 2  # tokens: the prompt's, and the one for which the decoding step is bound


def our_rate(model, backend, batch):
    prompts = np.random.default_rng(0).integers(300, 5000, (batch, PROMPT)).tolist()
    tokens = generate(model, backend, prompts, SamplingParams(UNTIMED + NEW, []))
    times = [time.perf_counter() for _ in tokens]
    return batch * NEW / (times[-1] - times[UNTIMED * batch - 1])


def their_rate(program, file, batch):
    flags = ["-t", worker_count(), "-npp", PROMPT, "-ntg", NEW, "-npl", batch, "-c", 2048]
    command = [program, "-m", file, *map(str, flags), "--output-format", "jsonl"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True)
    lines = (printed.stdout + printed.stderr).splitlines()
    return next(json.loads(line)["speed_tg"] for line in lines if "speed_tg" in line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("--model", default=MODEL)
    options, backend = parser.parse_args(), open_device("cpu")
    pretrained = PretrainedModel.open(options.model)
    print(f"{'weights':8}{'batch':>6}{'entrenar':>10}{'llama.cpp':>11}{'ratio':>7}")
    for kind in ("bf16", "q8_0"):
        model = LanguageModel(pretrained.config, dtypes.float32)
        choose_formats(model, backend, pretrained.stored_dtypes(), int8=kind == "q8_0")
        load_weights(model, pretrained.base_weights(), backend)
        with tempfile.TemporaryDirectory() as folder:
            entrenar.quantize(options.model, file := Path(folder, "model.gguf"), type=kind)
            for batch in BATCHES:
                rounds = [
                    (our_rate(model, backend, batch), their_rate(options.program, file, batch))
                    for _ in range(3)
                ]
                ours, theirs = np.median(rounds, axis=0)
                print(
                    f"{kind:8}{batch:6}{ours:10.0f}{theirs:11.0f}{ours / theirs:7.2f}", flush=True
                )


if __name__ == "__main__":
    main()
