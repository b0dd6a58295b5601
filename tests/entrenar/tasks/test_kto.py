"""KTO, against TRL, and the votes that it reads."""

from pathlib import Path

import pytest
import yaml

from tests.support import models, tasks
from tests.support.runs import metrics

pytestmark = pytest.mark.slow

KEYS = {"beta": 0.4, "desirable_weight": 1.5, "undesirable_weight": 2.5}


@pytest.mark.parametrize("training", [{}, {"micro_tokens": 30}, {"share_prefixes": False}], ids=str)
def test_training_matches_trl(entrenar, recipe, tiny, tiny_adapter, training, monkeypatch):
    """With a rate at which the reference point leaves 0."""
    rows = tasks.votes(12)
    job = recipe(
        rows,
        task={"name": "kto", **KEYS},
        data={"shuffle": False, "chat_template": False},
        lora={"init_from": str(tiny_adapter)},
        optimizer=tasks.PLAIN_SGD,
        training={"batch_size": 4, "epochs": 2} | training,
    )
    entrenar.json("train", job)
    assert max(x["kl"] for x in metrics("runs/job")) > 0.05
    monkeypatch.setattr("datasets.Dataset.shuffle", lambda rows, seed: rows)
    trainer = tasks.trl_trainer("kto", tiny, tiny_adapter, rows, 4, 6, **KEYS)
    tasks.assert_trains_alike(
        trainer, tiny_adapter, {"kl": "kl", "reward_margin": "rewards/margins"}
    )


def test_validation_is_one_step_of_all_its_rows(entrenar, recipe):
    data, task = {"shuffle": False, "val": "rows.jsonl"}, {"name": "kto", **KEYS}
    training = {"batch_size": 40, "max_steps": 3, "eval_every": 1}
    rows = [row | {"label": i > 1} for i, row in enumerate(tasks.votes(40))]  # which raises `kl`
    job = recipe(rows, task=task, data=data, optimizer=tasks.PLAIN_SGD, training=training)
    run = entrenar.json("train", job)
    *_, evaluated, step, _ = metrics("runs/job")
    assert step["kl"] > 0
    assert evaluated["eval_loss"] == pytest.approx(step["loss"], 1e-4)
    assert evaluated["eval_reward_margin"] == pytest.approx(step["reward_margin"], 1e-3)
    for data in ((), ("--data", "rows.jsonl")):
        found = entrenar.json("eval", "runs/job", *data)
        assert found["loss"] == pytest.approx(run["eval_loss"], 1e-4)
        assert found["reward_margin"] == pytest.approx(run["reward_margin"], 1e-3)


@pytest.mark.parametrize("count", [1, 2, 6, 15, 16])
def test_few_held_out_rows(entrenar, recipe, count):
    val = models.write_rows(Path("val.jsonl"), tasks.votes(count, seed=1))
    run = entrenar.json("train", recipe(tasks.votes(4), task="kto", data={"val": str(val)}))
    assert entrenar.json("eval", "runs/job")["loss"] == pytest.approx(run["eval_loss"], 1e-4)
    assert "bad answers" in entrenar.refusal("eval", "runs/job", "--metric", "chrf")["message"]


@pytest.mark.parametrize("name", ["label", "rating"])
def test_an_odd_vote_does_not_make_bad_answers_examples(entrenar, recipe, tiny, name):
    rows = [{"prompt": "red", "completion": "cat", name: x} for x in [*["up", "down"] * 4, "so-so"]]
    job = recipe(rows)
    refusal = entrenar.refusal("init", "--model", tiny, "--data", "rows.jsonl")
    assert ("must be a vote" in refusal["message"], refusal["line"]) == (True, 9)
    assert name != "label" or "task: kto" in entrenar.refusal("validate", job)["message"]


def test_the_spellings_of_a_vote(entrenar, recipe):
    good = [True, 1, 1.0, "TRUE", "+1", "Yes", "thumbs_up", "Thumbs up", "👍", "good"]
    bad = [False, 0, -1, "false", "No", "thumbs-down", "👎\ufe0f", "down"]
    rows = [{"prompt": "red", "completion": "cat", "label": x} for x in good + bad]
    rows.append({"instruction": "red", "output": "cat", "kto_tag": False})
    shown = entrenar.json("validate", recipe(rows, task="kto"), "--show", 99)["examples"]
    assert [x["label"] for x in shown] == [True] * len(good) + [False] * (len(bad) + 1)
    refusal = entrenar.refusal("validate", recipe([rows[0], rows[0] | {"label": 3}], task="kto"))
    assert ("label must be a vote" in refusal["message"], refusal["line"]) == (True, 2)


def test_a_vote_on_a_conversation_is_on_its_last_answer(entrenar, recipe, tiny_tokenizer):
    turns = zip(("user", "assistant") * 2, ("red", "cat", "blue", "dog"), strict=True)
    rows = [{"messages": [{"role": x, "content": y} for x, y in turns], "label": False}]
    (shown,) = entrenar.json("validate", recipe(rows, task="kto"), "--show", 1)["examples"]
    assert tiny_tokenizer.decode([x for x in shown["labels"] if x >= 0]) == "dog<|im_end|>"


def test_uneven_classes_are_given_their_weights(entrenar, recipe, tiny):
    rows, advice = tasks.votes(9), "task.desirable_weight: 1 and task.undesirable_weight: 2"
    assert advice in entrenar("validate", recipe(rows, task="kto")).err
    balanced = recipe(rows, task={"name": "kto", "undesirable_weight": 2})
    assert "warning" not in entrenar("validate", balanced).err
    entrenar.json("init", "--model", tiny, "--data", "rows.jsonl")
    task = yaml.safe_load(Path("recipe.yaml").read_text())["task"]
    assert (task["name"], task["undesirable_weight"]) == ("kto", 2)
