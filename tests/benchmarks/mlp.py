"""A compiled step of a small network beside PyTorch's eager step. It fails if ours is slower."""

import statistics
import sys
import time

import numpy as np
import torch
from torch.nn import functional

import engine
from engine import ops

ROUNDS, STEPS = 15, 200
PAUSE = 0.1  # seconds, for the other's threads to stop spinning


def stepping(model, optimizer, cross_entropy):
    def step(x, labels):
        optimizer.zero_grad()
        loss = cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def race(name):
    """The median seconds of a step, ours and theirs, from the same weights and batch."""
    random = np.random.default_rng(0)
    batch = random.normal(size=(64, 784)).astype(np.float32), random.integers(10, size=64)
    peer = torch.nn.Sequential(torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    model = engine.Sequential(engine.Linear(784, 256), ops.relu, engine.Linear(256, 10))
    model.load_state_dict({key: engine.tensor(x.numpy()) for key, x in peer.state_dict().items()})
    # So low a rate keeps the gradients away from denormal numbers, which would slow both.
    ours = stepping(model, getattr(engine, name)(model.parameters(), 1e-6), ops.cross_entropy)
    theirs = stepping(
        peer, getattr(torch.optim, name)(peer.parameters(), 1e-6), functional.cross_entropy
    )
    runners = [
        (engine.compile(ours), [*map(engine.tensor, batch)]),
        (theirs, [*map(torch.tensor, batch)]),
    ]
    rounds = []
    for _ in range(1 + ROUNDS):
        seconds, losses = [], []
        for step, arguments in runners:
            time.sleep(PAUSE)
            started = time.perf_counter()
            losses.append([step(*arguments).item() for _ in range(STEPS)])
            seconds.append((time.perf_counter() - started) / STEPS)
        np.testing.assert_allclose(*losses, rtol=1e-2)
        rounds.append(seconds)
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


if __name__ == "__main__":
    ratios = []
    for name in ("SGD", "AdamW"):
        ours, theirs = race(name)
        ratios.append(theirs / ours)
        print(f"{name:<6} {ours * 1e3:.2f} ms, PyTorch {theirs * 1e3:.2f}: {ratios[-1]:.2f} x")
    sys.exit(min(ratios) < 1)
