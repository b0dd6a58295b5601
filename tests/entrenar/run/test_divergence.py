"""Runs whose result would be empty or ruined, and what is saved of them."""

from pathlib import Path

import pytest

from tests.support import models, tasks
from tests.support.runs import metrics, weights

pytestmark = pytest.mark.slow

RUN = Path("runs/job")
CONSTANT = {"schedule": "constant", "warmup_steps": 0}
BOOM = {"name": "sgd", "lr": 1e7, "clip": 0} | CONSTANT


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"optimizer": {"lr": 1000}}, "blown the weights up"),
        ({"optimizer": {"lr": 1e30, "schedule": "constant"}}, "blown the weights up"),
        ({"optimizer": {"lr": 1e30}, "data": {"val": "rows.jsonl"}}, "validation loss is nan"),
        ({"optimizer": {"lr": 3}, "lora": False}, "raised the loss"),
        ({"optimizer": BOOM, "training": {"batch_size": 16}}, "blown the weights up"),
    ],
)
def test_a_ruined_result_is_a_failure(entrenar, recipe, sections, cause):
    error = entrenar.refusal("train", recipe(export=["q8_0"], **sections), status=1)
    assert cause in error["message"]
    assert "optimizer.lr is too high" in error["message"]
    assert not [*RUN.glob("adapter"), *RUN.glob("model*")]
    entrenar.json("eval", RUN / "last-good", "--data", "rows.jsonl")


def test_a_gradient_can_be_read_from_one_step_at_a_huge_rate(entrenar, recipe):
    job = recipe(optimizer=BOOM, training={"max_steps": 1})
    entrenar.json("train", job, "--lr", 1e4)
    earlier = weights(RUN)
    entrenar.refusal("train", job, "--overwrite", "--lr", 1e38, status=1)
    assert weights(RUN / ".replaced") == earlier


@pytest.mark.parametrize("shift", [0, 20])
def test_a_ruined_regression_is_a_failure_whatever_its_mean(entrenar, recipe, shift):
    rows = tasks.labelled(32, lambda text: len(text) / 70 - 0.6 + shift)
    job = recipe(rows, task="regress", lora=False, optimizer={"lr": 1} | CONSTANT)
    assert "raised the loss" in entrenar.refusal("train", job, status=1)["message"]


@pytest.mark.parametrize("shift", [0, 20])
def test_a_row_that_the_start_fits_by_chance_is_no_ruin(entrenar, recipe, shift):
    rows = [{"text": "red", "label": label + shift} for label in (0, 1, -1, 1, -1, 1, -3, 3)]
    sections = {"optimizer": {"lr": 0.02}, "data": {"shuffle": False}, "task": "regress"}
    result = entrenar.json(
        "train", recipe(rows, training={"batch_size": 1, "epochs": 2}, **sections)
    )
    assert result["loss"] > 2 * metrics(RUN)[0]["loss"] + 2
    assert float(entrenar.json("generate", RUN, "red")["text"]) == pytest.approx(shift, abs=1)
    assert shift or weights(RUN) == weights(RUN / "checkpoints/step-16")


def test_equal_rewards_are_a_failure_even_with_a_kl_term(entrenar, recipe):
    Path("rewards.py").write_text("def letters(completions): return [1] * len(completions)")
    job = recipe(tasks.prompts(2), task=tasks.GRPO | {"beta": 0.1}, training={"max_steps": 2})
    for _ in range(2):
        assert "same reward" in entrenar.refusal("train", job, "--resume", status=1)["message"]
    assert not (RUN / "adapter").exists()


@pytest.mark.parametrize("saving", [{"save_every": 1}, {"save_every": 1, "keep": 1}])
def test_last_good_has_the_last_weights_whose_loss_was_finite(entrenar, recipe, saving):
    sections = {"optimizer": BOOM | {"momentum": 0.5}, "lora": {"dropout": 0.1}}
    message = entrenar.refusal(
        "train", recipe(training={"max_steps": 20} | saving, **sections), status=1
    )["message"]
    step = len(metrics(RUN)) - 1
    assert f"as of step {step}, is in" in message
    entrenar("train", recipe(training={"max_steps": step}, **sections), "-o", "short")
    saved = (RUN / "last-good/adapter_model.safetensors").read_bytes()
    assert saved == weights(f"short/checkpoints/step-{step}")
    entrenar.json("eval", RUN / "last-good", "--data", "rows.jsonl")


def test_the_best_weights_outlast_a_divergence(entrenar, recipe):
    training = {"max_steps": 20, "eval_every": 1, "patience": 50}
    job = recipe(optimizer=BOOM, training=training, data={"val": "rows.jsonl"})
    assert "The best adapter" in entrenar.refusal("train", job, status=1)["message"]
    best = min(x["eval_loss"] for x in metrics(RUN) if "eval_loss" in x)
    assert entrenar.json("eval", RUN, "--data", "rows.jsonl")["loss"] == pytest.approx(best)


@pytest.mark.parametrize(("lora", "key"), [({"dora": True}, "lora.init_from"), (False, "model")])
def test_a_checkpoint_is_a_model(entrenar, recipe, lora, key):
    sections = {"optimizer": {"lr": 0.01} | CONSTANT, "lora": lora, "data": {"shuffle": False}}
    job = recipe(models.conversations(4), training={"max_steps": 3, "save_every": 1}, **sections)
    entrenar.json("train", job)
    checkpoint, loss = RUN / "checkpoints/step-2", pytest.approx(metrics(RUN)[2]["loss"])
    assert entrenar.json("eval", checkpoint, "--data", "rows.jsonl")["loss"] == loss
    entrenar.json("train", job, "-o", "next", f"--set={key}={checkpoint}")
    assert metrics("next")[0]["loss"] == loss
    entrenar.json("inspect", checkpoint)
