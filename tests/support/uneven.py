"""A job that is awkward to divide among ranks, and whether two runs of it agree."""

from pathlib import Path

import pytest
from safetensors.numpy import load

from tests.support import models, parity, tasks
from tests.support.parity import minus, worst
from tests.support.runs import metrics, weights

# With the tolerances for the weights' change that the tests against PEFT have.
SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.5, "weight_decay": 0.1}, parity.SGD[2]
ADAMW = parity.ADAMW[0], parity.ADAMW[2]


@pytest.fixture
def uneven(recipe):
    """Rows of uneven lengths. Each epoch ends in a batch of one, which leaves ranks idle."""

    def write(task="sft", optimizer=SGD[0], training=None, **sections):
        section, rows = tasks.JOBS[task]
        tasks.write_inputs(task)
        models.write_rows(Path("val.jsonl"), rows(16)[11:])
        return recipe(
            rows(11),
            task=section,
            data={"val": "val.jsonl"},
            optimizer=optimizer | {"warmup_steps": 0},
            training={"batch_size": 5, "max_steps": 5, "eval_every": 2} | (training or {}),
            **sections,
        )

    return write


def assert_alike(run, other, start, change):
    for ours, theirs in zip(metrics(run), metrics(other), strict=True):
        for line in (ours, theirs):
            line.pop("seconds", None), line.pop("computed_tokens", None)
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert worst(*(minus(load(weights(x)), start) for x in (run, other))) < change


@pytest.fixture
def alone(entrenar):
    """Trains `one` on one rank, and returns the weights that it started from."""

    def train(job):
        entrenar.json("train", job, "-o", "one")
        entrenar.json("train", job, "-o", "start", "--lr=1e-30", "--set", "training.max_steps=2")
        return load(weights("start"))

    return train
