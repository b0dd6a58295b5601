"""train --if-changed."""

import shutil
from pathlib import Path

import pytest

from tests.support import models
from tests.support.runs import assert_same, summary, weights

RUN = "runs/job"


def stamps():
    files = (x for x in Path(RUN).rglob("*") if x.is_file() and x.name != ".lock")
    return {file: file.stat().st_mtime_ns for file in files}


def test_nothing_happens_until_the_recipe_the_data_or_the_base_changes(entrenar, recipe, tiny):
    shutil.copytree(tiny, "base")
    training = "train", recipe(model="base", training={"batch_size": 4}), "--if-changed"
    first, before = entrenar.json(*training), stamps()
    Path("rows.jsonl").touch()
    assert (entrenar.json(*training), stamps()) == (first, before)
    assert "up to date" in entrenar(*training).out
    changes = {
        "tokens of data.train": lambda: models.write_rows(
            Path("rows.jsonl"), models.conversations(9)
        ),
        "model's weights": lambda: models.save_model(Path("base"), initializer_range=0.1),
        "lora.rank was 16": lambda: recipe(
            models.conversations(9), model="base", training={"batch_size": 4}, lora={"rank": 2}
        ),
    }
    for words, change in changes.items():
        old, _ = weights(RUN), change()
        outcome = entrenar(*training)
        assert (outcome.status, words in outcome.err, weights(RUN) != old) == (0, True, True)
    assert not [*Path(RUN).glob(".replaced*")]
    assert "either" in entrenar.refusal(*training, "--resume")["message"]


def test_an_interrupted_run_resumes_and_a_failed_one_replaces_nothing(entrenar, recipe, stopped):
    job = recipe(training={"max_steps": 4}, export="merged")
    entrenar.json("train", job, "-o", "whole")
    stopped(job, "--if-changed", call=3)
    assert "from step 2" in entrenar("train", job, "--if-changed").err
    assert_same(RUN)
    shipped = Path(RUN, "model/model.safetensors").read_bytes()
    assert entrenar("train", job, "--if-changed", "--lr", 1000).status == 1
    assert (Path(RUN, "model/model.safetensors").read_bytes(), weights(f"{RUN}/.replaced")) == (
        shipped,
        weights("whole"),
    )


def test_gates_and_exports_are_brought_up_to_date_without_training(entrenar, recipe):
    training = "train", recipe(), "--if-changed"
    entrenar.json(*training)
    for _ in range(2):
        outcome = entrenar(*training, "--set=gates.loss.max=0")
        assert (outcome.status, "step 1/" in outcome.err) == (3, False)
    for _ in range(2):
        entrenar.json(*training, "--set=export=merged")
        Path(RUN, "model/model.safetensors").unlink()
    assert summary(RUN)["gates"] == {}


def test_a_gate_is_applied_again_if_what_it_reads_has_changed(entrenar, recipe):
    def job(ok, **sections):
        rows = [{"prompt": "a", "completion": "b", "ok": ok}]
        return "train", recipe(rows, data={"val": "rows.jsonl"}, **sections), "--if-changed"

    Path("m.py").write_text("def field(predictions, references, ok): return ok")
    section, gates = {"metrics": "m.py:field", "max_new_tokens": 1}, {"field": {"min": 1}}
    assert [entrenar(*job(ok, eval=section, gates=gates)).status for ok in (1, 0)] == [0, 3]
    for rate, status in [(1e-9, 0), (0.02, 3)]:
        entrenar.json(*job(1), "-o", "other", "--lr", rate, "--epochs", 3)
        assert entrenar(*job(1, gates={"eval_loss": {"better_than": "other"}})).status == status


@pytest.mark.parametrize("flag", ["--resume", "--if-changed"])
def test_a_run_keeps_the_rate_that_auto_meant(entrenar, recipe, stopped, monkeypatch, flag):
    job = recipe(training={"max_steps": 4})
    entrenar.json("train", job, "-o", "whole")
    stopped(job, call=3)
    monkeypatch.setattr("entrenar.tasks.learning_rates.REFERENCE_WIDTH", 1)
    entrenar.json("train", job, flag)
    assert_same(RUN)
