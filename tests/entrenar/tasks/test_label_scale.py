"""Regression on labels of any scale and mean, and a classifier of many classes."""

import gc
import json
import tracemalloc
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import transformers
from peft import PeftModel

from engine.train.objectives.base import Objective
from tests.support import tasks
from tests.support.runs import metrics, weights

pytestmark = pytest.mark.slow

Classifier = transformers.AutoModelForSequenceClassification
ROWS = tasks.labelled(48, lambda text: len(text) / 70 - 0.6)
VALUES = np.array([row["label"] for row in ROWS])


@pytest.fixture
def job(recipe):
    def write(scale=1, shift=0, loss="mse", **sections):
        rows = [row | {"label": row["label"] * scale + shift} for row in ROWS]
        usual = {"optimizer": {"lr": 0.005, "weight_decay": 0.1}, "training": {"epochs": 4}}
        task = {"name": "regress", "loss": loss}
        return recipe(rows, task=task, **{"data": {"val": "rows.jsonl"}} | usual | sections)

    return write


def by_transformers(tiny, run):
    texts = [row["text"] for row in ROWS]
    batch = transformers.AutoTokenizer.from_pretrained(tiny)(
        texts, padding=True, return_tensors="pt"
    )
    base = Classifier.from_pretrained(tiny, num_labels=1, pad_token_id=2)
    peers = [PeftModel.from_pretrained(base, f"{run}/adapter")]
    peers.append(Classifier.from_pretrained(f"{run}/model", pad_token_id=2))
    return [peer.eval()(**batch).logits[:, 0].detach().numpy() for peer in peers]


@pytest.mark.parametrize(
    ("scale", "loss", "optimizer"), [(128, "mse", "adamw"), (2**-20, "l1", "sgd")]
)
def test_the_labels_unit_makes_no_difference(entrenar, job, tiny, scale, loss, optimizer):
    sections = {"loss": loss, "optimizer": {"name": optimizer, "lr": 0.005, "weight_decay": 0.1}}
    usual = entrenar.json("train", job(**sections), "-o", "usual")
    scaled = entrenar.json("train", job(scale, export=["merged"], **sections))
    assert scaled["mae"] / scale == pytest.approx(usual["mae"], 1e-4)
    power = 2 if loss == "mse" else 1
    for ours, theirs in zip(metrics("runs/job")[:-1], metrics("usual")[:-1], strict=True):
        assert ours["loss"] / scale**power == pytest.approx(theirs["loss"], 1e-4)
    for said in by_transformers(tiny, "runs/job"):
        assert abs(said / scale - VALUES).mean() == pytest.approx(usual["mae"], 1e-3)


def test_labels_far_from_zero(entrenar, job, tiny):
    """A tiny random model's hidden states have little in common, which makes it a hard case."""
    sections = {"optimizer": {"lr": 0.002}, "training": {"epochs": 15}}
    entrenar.json("train", job(100, 500, data={}, export=["merged"], **sections))
    by_a_constant = 100 * abs(VALUES - np.median(VALUES)).mean()
    for said in by_transformers(tiny, "runs/job"):
        assert (error := abs(said - 100 * VALUES - 500).mean()) < by_a_constant / 2
    assert entrenar.json("eval", "runs/job", "--data", "rows.jsonl")["mae"] == pytest.approx(
        error, 1e-3
    )
    further = job(100, 500, lora={"init_from": "runs/job"}, **sections)
    assert entrenar.json("train", further, "-o", "further")["mae"] < error


def test_validating_and_resuming_change_no_step(entrenar, job):
    entrenar.json("train", job(100, 500, optimizer={}, training={"max_steps": 5}), "-o", "once")
    often = job(100, 500, optimizer={}, training={"max_steps": 5, "eval_every": 2})
    result = entrenar.json("train", often, "-o", "often")
    once, whole = ([x["loss"] for x in metrics(run) if "loss" in x] for run in ("once", "often"))
    assert whole == pytest.approx(once, 1e-3)
    scores = entrenar.json("eval", "often", "--data", "rows.jsonl")
    assert scores["mae"] == pytest.approx(result["mae"], 1e-4)
    assert entrenar("train", often, "--set=training.max_time=0.001s").status == 75
    entrenar.json("train", often, "--resume")
    assert weights("runs/job") == weights("often")


def test_a_mean_that_no_head_can_hold(entrenar, job):
    assert "subtract 1,000 from" in entrenar.refusal("validate", job(1, 1000))["message"]
    assert "adds errors of about" in entrenar("train", job(1, 50), "--epochs=1").err


def test_a_run_of_the_first_format_resumes_on_unscaled_labels(entrenar, job):
    path = job(100, 500, training={"max_steps": 3}, optimizer={"lr": 1e-3})
    unscaled = "--set=task.standardize=false"
    entrenar.json("train", path, unscaled, "-o", "whole")
    assert entrenar("train", path, unscaled, "--set=training.max_time=0.001s").status == 75
    (file,) = Path("runs/job").glob("checkpoints/*/state.json")
    earlier = sha256(file.read_bytes()).hexdigest()
    state = json.loads(file.read_text()) | {"format_version": 1}
    del state["identity"]["recipe"]["task"]["standardize"]
    file.write_text(json.dumps(state))
    sums = file.with_name("SHA256SUMS")
    sums.write_text(sums.read_text().replace(earlier, sha256(file.read_bytes()).hexdigest()))
    entrenar.json("train", path, "--resume")
    assert weights("runs/job") == weights("whole")


def test_validating_many_classes_takes_what_is_planned(entrenar, recipe, monkeypatch):
    real, shares = Objective.evaluate, []

    def measure(self, *arguments, **options):
        gc.disable()  # the command's process collects only rarely
        tracemalloc.start()
        try:
            return real(self, *arguments, **options)
        finally:
            shares.append(tracemalloc.get_traced_memory()[1] / self.host_bytes)
            tracemalloc.stop()
            gc.enable()

    rows = [{"text": "red", "label": number} for number in range(300)]
    task = {"name": "classify", "labels": list(range(2000))}
    job = recipe(rows, task=task, data={"val": "rows.jsonl"}, training={"max_steps": 1})
    entrenar.json("train", job, "--warm")
    monkeypatch.setattr(Objective, "evaluate", measure)
    entrenar.json("train", job)
    assert 0.25 < shares[0] < 1
