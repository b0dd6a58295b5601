"""Reading what a run wrote, and running one as a process of its own."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from engine.train.executor import Executor
from tests.support.signals import hear_signals

COMMAND = [sys.executable, "-m", "entrenar_cli"]


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def untimed(run):
    return [{key: x for key, x in line.items() if key != "seconds"} for line in metrics(run)]


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def weights(run):
    (file,) = [*Path(run).glob("adapter/*.safetensors")] or Path(run).glob("model/*.safetensors")
    return file.read_bytes()


def checkpoints(run):
    return sorted(int(x.name.removeprefix("step-")) for x in Path(run).glob("checkpoints/step-*"))


def assert_succeeds_without(word, outcome):
    """A command that failed would lack the word too."""
    assert (outcome.status, word in outcome.err) == (0, False), outcome.err


def lines_in(run):
    path = Path(run, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


@contextmanager
def started(*arguments, **options):
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "preexec_fn": hear_signals,
    } | options
    with subprocess.Popen([*COMMAND, *map(str, arguments)], text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, process):
    """Whether it came true before the process ended."""
    while process.poll() is None:
        if condition():
            return True
        time.sleep(0.0005)
    return False


@pytest.fixture
def stopped(entrenar, monkeypatch):
    """Trains until Ctrl-C comes at the end of the given call of one of the executor's methods."""

    def train(*arguments, call, method="accumulate"):
        original, calls = getattr(Executor, method), iter(range(1, 10**6))

        def interrupting(*args):
            result = original(*args)
            if next(calls) == call:
                signal.raise_signal(signal.SIGINT)
            return result

        earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
        with monkeypatch.context() as patch:
            patch.setattr(Executor, method, interrupting)
            outcome = entrenar("train", *arguments, "--json")
        signal.signal(signal.SIGINT, earlier)
        assert outcome.status == 130, outcome.err
        return json.loads(outcome.out)

    return train


def assert_same(run, other="whole"):
    assert weights(run) == weights(other)
    assert untimed(run) == untimed(other)
    measured = ("tokens_per_second", "computed_tokens_per_second", "peak_bytes", "exports")
    measured += ("warnings", "settings")  # which tell how it was resumed, and where its base is
    ours, theirs = (
        {k: v for k, v in summary(x).items() if k not in measured} for x in (run, other)
    )
    assert ours == theirs
