"""Reward models: against TRL, in transformers, and as a reward in GRPO."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model

import entrenar as api
from tests.support import encoders, models, tasks
from tests.support.runs import metrics

pytestmark = pytest.mark.slow

Classifier = transformers.AutoModelForSequenceClassification
NAMES = {"reward_accuracy": "accuracy", "reward_margin": "margin"}


def turn(role, content):
    return {"role": role, "content": content.strip()}


def as_messages(row):
    sides = {x: [turn("assistant", row[x])] for x in ("chosen", "rejected")}
    return row | sides | {"prompt": [turn("user", row["prompt"])]}


def read_rows(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


@pytest.fixture
def trained(entrenar, recipe, tmp_path):
    """Trains `scorer` to prefer the answers that begin with "cat", and returns its summary."""

    def train(kind):
        keys = {"data": {"val": 0.25}, "optimizer": {"lr": 0.01}, "training": {"epochs": 4}}
        if kind == "plain text":
            keys["data"]["chat_template"] = False
        elif kind != "decoder":
            keys["model"] = str(encoders.save(tmp_path / "encoder", kind))
        return entrenar.json(
            "train", recipe(tasks.pairs(48), task="reward", **keys), "-o", "scorer"
        )

    return train


@pytest.mark.parametrize("training", [{}, {"micro_tokens": 40}], ids=str)
@pytest.mark.parametrize("form", ["text", "messages", "margins"])
def test_training_matches_trl(entrenar, recipe, tiny, form, training):
    torch.manual_seed(0)
    base = Classifier.from_pretrained(tiny, num_labels=1)
    get_peft_model(base, LoraConfig("SEQ_CLS", r=4, init_lora_weights=False)).save_pretrained(
        "start"
    )
    rows = tasks.pairs(10) if form == "text" else list(map(as_messages, tasks.pairs(10)))
    center = 0.3 if form == "margins" else 0
    rows = [x | {"margin": i / 4} for i, x in enumerate(rows)] if center else rows
    job = recipe(
        rows,
        task={"name": "reward", "center": center},
        data={"shuffle": False} | ({"chat_template": False} if form == "text" else {}),
        lora={"init_from": "start"},
        optimizer=tasks.PLAIN_SGD,
        training={"batch_size": 4} | training,
    )
    entrenar.json("train", job)
    assert all(x["computed_tokens"] < x["tokens"] for x in metrics("runs/job"))
    theirs = {"center_rewards_coefficient": center or None}
    trainer = tasks.trl_trainer("reward", tiny, "start", rows, 4, 3, **theirs)
    tasks.assert_trains_alike(trainer, "start", NAMES)


@pytest.mark.parametrize("kind", ["decoder", "plain text", "bert", "modernbert"])
def test_the_result_scores_as_it_does_in_transformers(entrenar, trained, kind):
    run = trained(kind)
    assert run["baseline"]["reward_accuracy"] == 0.5 < 0.7 < run["reward_accuracy"]
    pairs = tasks.pairs(5, seed=1)
    rows = [
        {"prompt": x["prompt"], "completion": x[k]} for x in pairs for k in ("chosen", "rejected")
    ]
    for name, given in (("answers", rows), ("pairs", pairs)):
        data = models.write_rows(Path(f"{name}.jsonl"), given)
        entrenar.json("generate", "scorer", "--data", data, "-o", f"scored-{name}.jsonl")
    ours = [x["generated"] for x in read_rows("scored-answers.jsonl")]
    by_pair = [(x["generated"], x["generated_rejected"]) for x in read_rows("scored-pairs.jsonl")]
    assert sum(by_pair, ()) == pytest.approx(ours, abs=1e-4)
    margin = sum(a - b for a, b in by_pair) / len(pairs)
    assert entrenar.json("eval", "scorer", "--data", "pairs.jsonl")[
        "reward_margin"
    ] == pytest.approx(margin, 1e-3)
    assert entrenar.json("eval", "scorer")["loss"] == pytest.approx(run["eval_loss"], abs=1e-4)

    entrenar.json("merge", "scorer", "-o", "merged", "--dtype", "fp32")
    tokenizer = transformers.AutoTokenizer.from_pretrained("merged")
    prompts, answers = ([row[name] for row in rows] for name in ("prompt", "completion"))
    texts = prompts, answers
    if kind == "plain text":
        texts = [[x + y + tokenizer.eos_token for x, y in zip(*texts, strict=True)]]
    elif kind == "decoder":
        chats = [
            [turn("user", x), {"role": "assistant", "content": y}]
            for x, y in zip(*texts, strict=True)
        ]
        texts = [tokenizer.apply_chat_template(chats, tokenize=False)]
        assert [x["label"] for x in api.load("scorer").predict(chats)] == pytest.approx(
            ours, abs=1e-4
        )
    batch = tokenizer(
        *texts, padding=True, return_tensors="pt", add_special_tokens=kind != "decoder"
    )
    adapted = AutoPeftModelForSequenceClassification.from_pretrained("scorer/adapter")
    for model in (Classifier.from_pretrained("merged"), adapted):
        assert model.eval()(**batch).logits[:, 0].tolist() == pytest.approx(ours, abs=1e-3)


@pytest.mark.parametrize("kind", ["decoder", "bert"])
def test_a_reward_model_rewards_grpo_s_answers(entrenar, recipe, trained, kind):
    trained(kind)
    rows = [row | {"system": "blue"} for row in tasks.prompts(8)]
    task = tasks.GRPO | {"rewards": ["scorer"]}
    keys = {"data": {"val": "rows.jsonl"}, "optimizer": {"lr": 0.005}, "training": {"epochs": 2}}
    plain = entrenar.json("plan", recipe(rows, task=task | {"rewards": ["json"]}, **keys))
    job = recipe(rows, task=task, **keys)
    plans = [x["policies"]["save_all"] for x in (entrenar.json("plan", job), plain)]
    assert plans[0]["weights_bytes"] > plans[1]["weights_bytes"]
    run = entrenar.json("train", job)
    assert all(x["reward_std"] > 0 for x in metrics("runs/job") if "loss" in x)
    entrenar.json("eval", "runs/job", "-o", "answers.jsonl")
    pairs = zip(rows, read_rows("answers.jsonl"), strict=True)
    chats = [
        [
            turn("system", "blue"),
            turn("user", x["prompt"]),
            {"role": "assistant", "content": y["generated"]},
        ]
        for x, y in pairs
    ]
    scores = [x["label"] for x in api.load("scorer").predict(chats)]
    assert run["reward"] == pytest.approx(sum(scores) / len(scores), abs=1e-3)


def test_another_model_s_answers_are_scored(entrenar, tiny, trained):
    trained("decoder")
    models.write_rows(Path("a.jsonl"), [{"prompt": "red cat", "text": "blue"}])
    flags = "--column", "text=null", "--max-new-tokens", 3
    entrenar.json("generate", tiny, "--data", "a.jsonl", "-o", "b.jsonl", *flags)
    flags = "--column", "completion=generated"
    entrenar.json("generate", "scorer", "--data", "b.jsonl", "-o", "c.jsonl", *flags)
    (row,) = read_rows("c.jsonl")
    chat = [turn("user", "red cat"), {"role": "assistant", "content": row["generated"]}]
    assert row["reward"] == pytest.approx(api.load("scorer").predict([chat])[0]["label"])


def test_a_reward_model_says_that_it_truncates(entrenar, recipe, trained):
    trained("bert")
    job = recipe([{"prompt": "red cat " * 60}], task=tasks.GRPO | {"rewards": ["scorer"]})
    assert "tokens of a prompt and its answer" in entrenar("train", job).err


def test_a_model_that_writes_text_is_no_reward(entrenar, recipe, tiny):
    job = recipe(tasks.prompts(2), task=tasks.GRPO | {"rewards": [str(tiny)]})
    assert "no reward model" in entrenar.refusal("validate", job)["message"]
