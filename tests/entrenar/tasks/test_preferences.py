"""DPO, ORPO and SimPO, against TRL."""

import json
import math
from pathlib import Path

import pytest
import transformers
import yaml

from engine.train.forward import ForwardPass
from tests.support import models, tasks
from tests.support.rows import trained_text
from tests.support.runs import metrics, summary

NAMES = {"reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies"}


def turn(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def as_in_trl(entrenar, recipe, tiny, tiny_adapter):
    def compare(task, rows, theirs=None, model=tiny, template=False, training=None, **sections):
        job = recipe(
            rows,
            model=str(model),
            task=task,
            data={"shuffle": False} | ({} if template else {"chat_template": False}),
            lora={"init_from": str(tiny_adapter)},
            optimizer=tasks.PLAIN_SGD,
            training={"batch_size": 4, "epochs": 2} | (training or {}),
            **sections,
        )
        steps = entrenar.json("train", job)["steps"]
        trainer = tasks.trl_trainer(
            task["name"], model, tiny_adapter, rows, 4, steps, **theirs or {}
        )
        tasks.assert_trains_alike(trainer, tiny_adapter, NAMES)

    return compare


@pytest.mark.slow
@pytest.mark.parametrize("training", [{}, {"micro_tokens": 40}, {"share_prefixes": False}], ids=str)
@pytest.mark.parametrize(
    ("task", "theirs"),
    [
        ({"name": "dpo"}, {}),
        ({"name": "orpo", "beta": 0.7}, {"beta": 0.7}),
        ({"name": "simpo", "beta": 2, "gamma": 1.2}, {"beta": 2, "simpo_gamma": 1.2}),
    ],
    ids=["dpo", "orpo", "simpo"],
)
def test_training_matches_trl(as_in_trl, task, theirs, training):
    as_in_trl(task, tasks.pairs(10), theirs, training=training)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "orpo", "simpo"])
def test_the_defaults_match_trl_on_every_device(as_in_trl, name, device):
    as_in_trl({"name": name}, tasks.pairs(4), device=device, precision="fp32")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["messages", "implicit messages", "implicit strings"])
def test_other_forms_of_rows_match_trl(as_in_trl, tmp_path, form):
    # TRL trains any space after the end of a turn too, so this template has none.
    model = models.save_model(tmp_path / "model", template=models.CHATML.replace("|>\n{%", "|>{%"))
    rows = []
    for row in tasks.pairs(4):
        prompt = [turn("user", "red"), turn("assistant", "blue"), turn("user", row.pop("prompt"))]
        answers = {side: [turn("assistant", text.strip())] for side, text in row.items()}
        if form == "implicit strings":
            rows.append({side: f"Q: {prompt[2]['content']} A:{text}" for side, text in row.items()})
        elif form == "implicit messages":
            rows.append({side: prompt + answer for side, answer in answers.items()})
        else:
            rows.append({"prompt": prompt, **answers})
    as_in_trl({"name": "dpo", "beta": 0.5}, rows, {"beta": 0.5}, model, template=True)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fresh", "adapter", "full", "nf4 in bf16"])
def test_dpo_starts_at_ln_2_and_runs_its_reference_once(
    entrenar, recipe, tiny, tiny_adapter, monkeypatch, start
):
    seen, original = [], ForwardPass.__call__
    monkeypatch.setattr(
        ForwardPass, "__call__", lambda self, x: seen.extend(x) or original(self, x)
    )
    sections = {
        "fresh": {},
        "adapter": {"lora": {"init_from": str(tiny_adapter)}},
        "full": {"lora": False},
        "nf4 in bf16": {"model": {"path": str(tiny), "quantize": "nf4"}, "precision": "bf16"},
    }[start]
    job = recipe(tasks.pairs(8), task="dpo", training={"epochs": 3, "batch_size": 4}, **sections)
    entrenar.json("train", job)
    first = metrics("runs/job")[0]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert (first["reward_accuracy"], len(seen)) == (0, 8)


def test_validation_is_against_the_starting_policy(entrenar, recipe, tiny, tiny_adapter):
    val = tasks.pairs(40, seed=1)
    models.write_rows(Path("val.jsonl"), val)
    job = recipe(
        tasks.pairs(4),
        task="dpo",
        data={"val": "val.jsonl", "chat_template": False},
        lora={"init_from": str(tiny_adapter)},
        optimizer=tasks.PLAIN_SGD,
        gates={"reward_accuracy": {"min": 1}},
    )
    assert entrenar("train", job).status == 3
    trainer = tasks.trl_trainer(
        "dpo",
        tiny,
        tiny_adapter,
        tasks.pairs(4),
        4,
        1,
        {"eval_dataset": tasks.Dataset.from_list(val)},
    )
    trainer.train()
    theirs, ours, line = trainer.evaluate(), summary("runs/job"), metrics("runs/job")[-1]
    assert ours["eval_loss"] == pytest.approx(theirs["eval_loss"], abs=1e-5)
    for name, their_name in NAMES.items():
        assert (
            ours[name]
            == line[f"eval_{name}"]
            == pytest.approx(theirs[f"eval_{their_name}"], abs=1e-5)
        )


USER, CAT, DOG = turn("user", "red blue"), turn("assistant", "cat"), turn("assistant", "dog")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "red blue", "chosen": [CAT], "rejected": [DOG]},
        {"prompt": [USER], "chosen": "cat", "rejected": "dog"},
        {"prompt": [USER], "chosen": CAT, "rejected": {"from": "gpt", "value": "dog"}},
        {"prompt": [USER], "chosen": [USER, CAT], "rejected": [USER, DOG]},
        {
            "prompt": "red blue",
            "chosen": [USER, CAT],
            "rejected": [USER, DOG],
            "messages": [USER, CAT],
        },
        {"prompt": None, "Chosen": [USER, CAT], "Rejected": [USER, DOG]},
    ],
)
def test_every_spelling_of_a_pair_is_the_same(examples, tiny, row):
    plain = examples([{"prompt": "red blue", "chosen": "cat", "rejected": "dog"}], task="dpo")
    assert examples([row], task="dpo") == plain
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    assert [trained_text(tokenizer, x) for x in plain] == ["cat<|im_end|>", "dog<|im_end|>"]


def test_each_side_has_the_whole_max_length(entrenar, recipe, examples):
    rows = [{"prompt": "red", "chosen": "cat", "rejected": "dog " * 30}]
    chosen, rejected = (len(x["input_ids"]) for x in examples(rows, task="dpo"))
    assert examples(rows, task="dpo", data={"max_length": rejected})
    cut = examples(rows, task="dpo", data={"max_length": chosen + 2, "overlong": "truncate"})
    assert [len(x["input_ids"]) for x in cut] == [chosen, chosen + 2]
    error = entrenar.refusal("validate", recipe(rows, task="dpo", data={"max_length": chosen}))
    assert f"has {rejected} tokens" in error["message"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "red", "chosen": "cat", "rejected": "dog"}, "has no prompt"),
        (
            {"question": "red", "chosen": "It is a cat", "rejected": "It is a dog"},
            "question would be left out",
        ),
        ({"prompt": None, "chosen": "It is a cat", "rejected": "It is a dog"}, "prompt is null"),
        ({"chosen": "The cat", "rejected": "That dog"}, "has no prompt"),
        ({"chosen": [CAT], "rejected": [DOG]}, "has no prompt"),
        ({"prompt": "red", "chosen": "cat", "rejected": None}, "rejected is null"),
        ({"prompt": "red", "chosen": "cat", "rejected": " "}, "nothing to train"),
        ({"prompt": "red", "chosen": True, "rejected": "dog"}, "chosen must be a string"),
        ({"prompt": "red", "completion": "cat"}, "expected the fields chosen and rejected"),
    ],
)
def test_a_bad_pair_is_refused_with_its_line(entrenar, recipe, row, message):
    error = entrenar.refusal("train", recipe([*tasks.pairs(2), row], task="orpo"))
    assert (message in error["message"], error["line"]) == (True, 3), error


def test_a_pair_without_a_preference_is_pointed_out(entrenar, recipe):
    row = {"prompt": "red", "chosen": "cat", "rejected": "cat"}
    assert "nothing was learnt" in entrenar("train", recipe([row], task="dpo")).err
    outcome = entrenar("train", recipe([*tasks.pairs(2), row], task="dpo"), "--overwrite")
    assert (outcome.status, "teaches no preference" in outcome.err) == (0, True)


def test_from_init_to_eval(entrenar, tiny):
    rows = [
        {"question": x["prompt"], "chosen": "cat", "rejected": x["rejected"]}
        for x in tasks.pairs(16)
    ]
    data = models.write_rows(Path("rows.jsonl"), rows)
    written = entrenar.json("init", "--model", tiny, "--data", data, "--template", "dpo")
    assert written["columns"] == {"prompt": "question"}
    assert yaml.safe_load(Path("recipe.yaml").read_text())["task"]["name"] == "dpo"
    entrenar.json("train", "recipe.yaml", "--lr", 0.01, "--epochs", 8, "--set", "task=orpo")
    before = entrenar.json("eval", tiny, "--data", data, "--column", "prompt=question")
    after = entrenar.json(
        "eval", "runs/recipe", "--data", data, "--generate", "--max-new-tokens", 4
    )
    assert before["preference_accuracy"] < after["preference_accuracy"] == 1
    assert after["loss"] < before["loss"]
    assert json.loads(Path("runs/recipe/summary.json").read_text())["task"] == "orpo"
