"""Greedy generation beside transformers on this machine's CPU, in fp32.

python -m tests.benchmarks.generation [--prompt 32] [--new 64]

The prompts have nothing in common, and no token stops an answer. The times include reading the
prompts and, for entrenar, planning its graph. Each is the median of three turns.
"""

import argparse
import time

import numpy as np
import torch

from engine.generation.sampling import SamplingParams
from engine.generation.scheduler import generate
from engine.graph import dtypes
from engine.models.pretrained import PretrainedModel
from engine.runtime.devices import open_device
from tests.support import models


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=32)
    parser.add_argument("--new", type=int, default=64)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    options, backend = parser.parse_args(), open_device("cpu")
    model = PretrainedModel.open(models.SMOLLM2).load(backend, dtypes.float32)
    peer = models.load(models.SMOLLM2)
    peer.generation_config.eos_token_id = None

    def ours(prompts):
        answers = [[] for _ in prompts]
        for event in generate(model, backend, prompts.tolist(), SamplingParams(options.new, [])):
            answers[event.prompt].append(event.token)
        return answers

    def theirs(prompts):
        ids = torch.tensor(prompts)
        output = peer.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=options.new, do_sample=False
        )
        return output[:, options.prompt :].tolist()

    print(f"{'batch':>5}{'entrenar':>10}{'transformers':>14}{'ratio':>7}{'same answers':>14}")
    for batch in options.batches:
        prompts = np.random.default_rng(0).integers(300, 5000, (batch, options.prompt))
        same = sum(a == b for a, b in zip(ours(prompts), theirs(prompts), strict=True))
        rates = {ours: [], theirs: []}
        for side in [ours, theirs] * 3:
            time.sleep(0.5)  # for the other's threads to go to sleep
            started = time.perf_counter()
            side(prompts)
            rates[side].append(batch * options.new / (time.perf_counter() - started))
        a, b = map(np.median, rates.values())
        print(f"{batch:5}{a:10.1f}{b:14.1f}{a / b:7.2f}{same:14}")


if __name__ == "__main__":
    main()
