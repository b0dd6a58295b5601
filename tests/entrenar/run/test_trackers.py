"""Trackers, through their own clients, on files."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import metrics, summary

pytestmark = pytest.mark.slow

RUN = Path("runs/job")


def from_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(RUN / "tensorboard")).Reload()
    return {
        tag: [(x.step, x.value) for x in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def from_wandb():
    from wandb.proto.wandb_internal_pb2 import Record

    found, files = {}, sorted(RUN.glob("wandb/offline-run-*/*.wandb"))
    assert len({x.name for x in files}) == 1  # one run's id
    for record in (Record.FromString(x) for file in files for x in log_records(file.read_bytes())):
        row = {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item}
        for key, value in row.items():
            found.setdefault(key, []).append((row["step"], value))
    return found


def log_records(content):
    """LevelDB's log: blocks of 32 KiB, of parts with a checksum, a length and a kind."""
    position, record = 7, b""
    while position < len(content):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        length, kind = (
            int.from_bytes(content[position + 4 : position + 6], "little"),
            content[position + 6],
        )
        record += content[position + 7 : (position := position + 7 + length)]
        if kind in (1, 4):  # whole, or the last part
            yield record
            record = b""


def from_mlflow():
    script = """
import json, mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs([client.get_experiment_by_name("entrenar").experiment_id])
assert (run.info.status, run.data.params["lora.rank"]) == ("FINISHED", "16")
history = {x: client.get_metric_history(run.info.run_id, x) for x in run.data.metrics}
print(json.dumps({key: [(x.step, x.value) for x in xs] for key, xs in history.items()}))
"""
    return json.loads(subprocess.check_output([sys.executable, "-c", script]))


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "mlflow"])
def test_a_tracker_gets_each_step_once_across_a_resume(entrenar, recipe, name, monkeypatch):
    monkeypatch.setattr("entrenar.run.run.HURRIED_SECONDS", 60)
    job = recipe(data={"val": 0.2}, training={"max_steps": 5, "eval_every": 2}, log=[name])
    assert entrenar("train", job, "--set", "training.max_time=0.001s").status == 75
    outcome = entrenar("train", job, "--resume", "--json", "--quiet")
    assert (outcome.status, outcome.err, json.loads(outcome.out)) == (0, "", summary(RUN))
    found = globals()[f"from_{name}"]()
    for key in ("loss", "lr", "grad_norm", "eval_loss"):
        expected = [x for line in metrics(RUN) if key in line for x in (line["step"], line[key])]
        assert [x for pair in sorted(found[key]) for x in pair] == pytest.approx(expected)


def test_tensorboard_forgets_a_replaced_run(entrenar, recipe):
    for steps in (5, 2):
        entrenar.json(
            "train", recipe(training={"max_steps": steps}, log=["tensorboard"]), "--overwrite"
        )
    assert [step for step, _ in from_tensorboard()["loss"]] == [1, 2]


def test_a_tracker_that_fails_or_hangs_ends_no_run(entrenar, recipe, monkeypatch):
    RUN.mkdir(parents=True)
    (RUN / "tensorboard").write_text("in the way")
    outcome = entrenar("train", recipe(log=["tensorboard"]))
    assert (outcome.status, "tensorboard failed" in outcome.err) == (0, True)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr("entrenar.run.run.TRACKER_SECONDS", {})
        outcome = entrenar("train", recipe(log=["mlflow"]), "--overwrite")
    assert (outcome.status, "mlflow did not answer" in outcome.err) == (0, True)


def test_a_missing_client_is_refused_before_the_run(entrenar, recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert 'pip install ".[wandb]"' in entrenar.refusal("train", recipe(log=["wandb"]))["message"]
