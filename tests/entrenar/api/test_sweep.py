"""sweep: its runs, its ranking, halving and resuming."""

import json
import signal
from pathlib import Path

import pytest

from engine.train.executor import Executor
from tests.support.browser import MARKUP, in_chromium
from tests.support.runs import summary, weights

RATES = "--try", "optimizer.lr=1e-5,0.02,1e-4,0.003"


@pytest.fixture
def job(recipe):
    return recipe(data={"val": "rows.jsonl"}, training={"max_steps": 12, "batch_size": 4})


@pytest.fixture
def updates(monkeypatch):
    """Counts the steps that are taken, and raises Ctrl-C in the one that is `interrupted`."""

    def update(*arguments):
        real(*arguments)
        counts["steps"] += 1
        if counts["steps"] == counts["interrupted"]:
            signal.raise_signal(signal.SIGINT)

    real, counts = Executor.update, {"steps": 0, "interrupted": 0}
    monkeypatch.setattr(Executor, "update", update)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield counts
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.slow
def test_each_combination_is_the_run_that_train_makes(entrenar, job, tmp_path):
    tries = "--try=optimizer.lr=0.01,1e9", f"--try=data.system=red,{json.dumps(MARKUP)}"
    outcome = entrenar("sweep", job, *tries, "--set=training.max_steps=3", "--json")
    found = json.loads(outcome.out)
    assert [list(x["settings"].values()) for x in found["runs"]] == [
        [x, y] for x in (0.01, 1e9) for y in ("red", MARKUP)
    ]
    assert [x["status"] for x in found["runs"]] == ["completed"] * 2 + ["failed"] * 2
    assert (
        found["best"] == min(found["runs"][:2], key=lambda x: x["metrics"]["eval_loss"])["output"]
    )
    assert (outcome.status, "does not rank them fairly" in outcome.err) == (0, True)
    entrenar.json("train", job, "--lr", 0.01, "--set=data.system=red", "--set=training.max_steps=3")
    assert weights(found["runs"][0]["output"]) == weights("runs/job")
    page = in_chromium(Path("runs/job-sweep/report.html"), tmp_path / "profile")
    assert sum(MARKUP in row for row in page.table("runs")) == 2


def test_halving_takes_fewer_steps_and_resumes_to_the_same_best_run(entrenar, job, updates):
    entrenar.json("train", job, "--lr", 0.02)
    updates |= {"steps": 0, "interrupted": 5}
    assert entrenar("sweep", job, *RATES, "--halving").status == 130
    assert "--resume" in entrenar.refusal("sweep", job, *RATES, "--halving")["message"]
    assert "cannot resume" in entrenar.refusal("sweep", job, *RATES, "--resume")["message"]
    found = entrenar.json("sweep", job, *RATES, "--halving", "--resume")
    progress = [(x["status"], x["steps"]) for x in found["runs"]]
    assert progress == [("stopped", 3), ("completed", 12), ("stopped", 3), ("stopped", 4)]
    assert weights(found["best"]) == weights("runs/job")
    assert entrenar.json("sweep", job, *RATES, "--halving", "--resume") == found
    assert updates["steps"] == 22
    assert (
        summary(found["runs"][0]["output"])["eval_loss"] == found["runs"][0]["metrics"]["eval_loss"]
    )


def test_another_metric_ranks_them_and_a_failed_gate_disqualifies(entrenar, job):
    sweeping = "sweep", job, "--try=optimizer.lr=1e-5,0.02", "--set=eval.max_new_tokens=4"
    found = entrenar.json(*sweeping, "--metric", "chrf")
    assert found["best"] == max(found["runs"], key=lambda x: x["metrics"]["chrf"])["output"]
    bar = sum(x["metrics"]["eval_loss"] for x in found["runs"]) / 2
    gate = f"--set=gates.eval_loss.min={bar}"
    gated = entrenar.json(*sweeping, "--metric=chrf", "--resume", gate)
    assert [x["passed"] for x in gated["runs"]] == [True, False]
    assert gated["best"] == gated["runs"][0]["output"]


def test_a_users_metric_is_mended_and_the_loss_breaks_its_tie(entrenar, job):
    sweeping = "sweep", job, "--try=optimizer.lr=1e-5,0.02", "--metric=tie", "--resume"
    sweeping += ("--set=eval={metrics: m.py:tie, max_new_tokens: 1}", "--set=training.max_steps=2")
    Path("m.py").write_text("def tie(a, b): return 1 / 0")
    assert "ZeroDivisionError" in entrenar.refusal(*sweeping, status=1)["message"]
    Path("m.py").write_text("def tie(a, b): return [1] * len(a)")
    assert entrenar.json(*sweeping)["best"].endswith("2-lr=0.02")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--try=optimizer.lr=0.1,fast"], "optimizer.lr=fast"),
        (["--try=lora.rnak=1,2"], "did you mean 'lora.rank'"),
        (["--try=data.max_length=256,3"], "more than 3"),
        (["--try=lora.rank=1,1"], "twice"),
        (["--try=lora.rank"], "expected"),
        (["--try=lora.rank=1,2", "--set=data.val=null"], "needs data.val"),
        (["--try=lora.rank=1,2", "--metric=accuracy"], "must be one of"),
    ],
)
def test_every_run_is_checked_before_any_is_trained(entrenar, job, flags, words):
    assert words in entrenar.refusal("sweep", job, *flags)["message"]
    assert not Path("runs").exists()
