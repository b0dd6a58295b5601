"""The task, columns and settings that init proposes, and what `lr: auto` then means."""

from pathlib import Path

import pytest
import yaml

from engine.nn.lora import LoraConfig
from entrenar.choices import Starter
from entrenar.tasks import TASKS
from entrenar.tasks.learning_rates import SUPERVISED_RATES
from tests.support import encoders, models, tasks
from tests.support.checkout import ROOT
from tests.support.parity import adapter_weights

CELLS = {
    "words": lambda n: f"red cat {n}",
    "class": lambda n: f"kind {n // 120}",  # sorted, so that the first hundred rows have only one
    "code": lambda n: n % 30,
    "float": lambda n: n / 7,
    "stars": lambda n: n % 5 + 1,
    "list": lambda n: ["a", "b"][: n % 3],
    "id": lambda n: n,
}


@pytest.mark.parametrize(
    ("fields", "flags", "task", "columns"),
    [
        ("text:words category:class", [], "classify", {"label": "category"}),
        ("id:id ticket:words team:class", [], "classify", {"text": "ticket", "label": "team"}),
        ("question:words label:code", [], "classify", {"text": "question"}),
        ("sentence:words tags:list", [], "classify", {"text": "sentence", "label": "tags"}),
        ("text:words label:float", [], "regress", {}),
        ("review:words rating:stars", [], "regress", {"text": "review", "label": "rating"}),
        ("text:words rating:stars", ["--template=classify"], "classify", {"label": "rating"}),
        ("a:words b:class c:class", ["--column=label=b"], "classify", {"text": "a", "label": "b"}),
        ("text:words category:class", ["--template=sft"], "sft", {}),
        ("question:words answer:code", [], "sft", {"prompt": "question", "completion": "answer"}),
        (
            "question:words a:code",
            ["--column=completion=a"],
            "sft",
            {"prompt": "question", "completion": "a"},
        ),
        ("a:id b:id c:id text:words intent:class", [], "classify", {"label": "intent"}),
        (
            "premise:words hypothesis:words label:class",
            [],
            "classify",
            {"text": "premise", "text_pair": "hypothesis"},
        ),
        ("query:words doc:class label:float", [], "regress", {"text": "query", "text_pair": "doc"}),
        ("text:words reply:words label:code", [], "classify", {"text_pair": "reply"}),
        ("query:words pos:class", [], "embed", {"anchor": "query", "positive": "pos"}),
        (
            "text:words text_pair:words score:stars",
            ["--template=embed"],
            "embed",
            {"label": "score"},
        ),
        ("tweet_id:id text:words", [], "sft", {}),
        ("text:words source:class", [], "sft", {}),
        ("prompt:words completion:class category:class", [], "sft", {}),
        (
            "question:words preferred:words rejected:class",
            [],
            "dpo",
            {"prompt": "question", "chosen": "preferred"},
        ),
    ],
)
def test_the_task_follows_from_the_data(entrenar, tiny, fields, flags, task, columns):
    kinds = dict(field.split(":") for field in fields.split())
    models.write_rows(
        Path("a.jsonl"), [{k: CELLS[x](n) for k, x in kinds.items()} for n in range(240)]
    )
    found = entrenar.json("init", "--model", tiny, "--data", "a.jsonl", *flags)
    assert (found["task"], found["columns"]) == (task, columns)
    assert found["reasons"]["task.name"] in Path("recipe.yaml").read_text()
    assert ("an encoder" in found["reasons"].get("model.path", "")) == (task not in ("sft", "dpo"))
    assert entrenar.json("validate", "recipe.yaml")["val_rows"] == 24


@pytest.mark.slow
def test_a_model_that_writes_no_text_gets_a_task_that_it_can_learn(entrenar, tmp_path):
    encoders.save(tmp_path / "model", "bert", "ForSequenceClassification", num_labels=1)
    start = "init", "--model", "model", "--data", "a.csv", "--overwrite"
    Path("a.csv").write_text("question,answer,label\nred,cat,0\nblue,dog,1\n")
    assert "warning" not in entrenar(*start).err
    written = yaml.safe_load(Path("recipe.yaml").read_text())
    assert written["task"] == {"name": "regress", "loss": "bce"}
    assert written["data"]["columns"] == {"text": "question", "text_pair": "answer"}
    encoders.save(tmp_path / "bare", "bert")
    Path("a.csv").write_text("question,answer\nred,cat\nblue,dog\n")
    assert entrenar.json(*start, "--model", "bare")["task"] == "embed"
    Path("a.csv").write_text("The red cat runs.,A cat runs.,4\nblue,dog,1\n")
    assert "add a header line" in entrenar.refusal(*start)["message"]


def test_what_init_cannot_use_is_named_and_a_users_file_stays(entrenar, tiny):
    start = "init", "--model", tiny, "--data", "a.csv", "--overwrite"
    Path("a.csv").write_text("text,score\n" + "red,0.5\n" * 9 + "cat,N/A\n")
    assert entrenar.refusal(*start)["line"] == 11
    Path("a.csv").write_text("text,summary\nred cat,red\n")
    assert "only continues the text" in entrenar(*start).err
    Path("a.csv").write_text("prompt\nred\n")
    Path("recipe_rewards.py").write_text("mine")
    entrenar.json(*start, "--template", "grpo")
    assert Path("recipe_rewards.py").read_text() == "mine"


@pytest.mark.parametrize("name", TASKS)
def test_every_task_has_a_preset(entrenar, tiny, name):
    assert name in list(Starter)
    models.write_rows(Path("a.jsonl"), tasks.JOBS[name][1](8))
    tasks.write_inputs(name)
    flags = "--template", name, *["--teacher", "teacher"] * (name == "distill")
    found = entrenar.json("init", "--model", tiny, "--data", "a.jsonl", *flags)
    assert (
        found["task"]
        == entrenar.json("train", "recipe.yaml", "--set=training.max_steps=1", "--set=device=cpu")[
            "task"
        ]
        == name
    )


def test_grpo_is_rewarded_for_the_result_of_a_worked_answer(entrenar, tiny):
    models.write_rows(Path("a.jsonl"), [{"question": "1 + 1", "answer": "It is\n#### 2"}])
    entrenar.json("init", "--model", tiny, "--data", "a.jsonl", "--template", "grpo")
    written = yaml.safe_load(Path("recipe.yaml").read_text())
    assert (written["task"]["rewards"], written["eval"]) == (
        ["exact_match"],
        {"extract": "#### *(.+)"},
    )
    entrenar.json("validate", "recipe.yaml")


def test_a_template_is_named_or_chosen_for_tools(entrenar, tiny, tmp_path):
    base = models.save_model(tmp_path / "base", template=None, max_position_embeddings=2048)
    data = models.write_rows(Path("a.jsonl"), [{"prompt": "a", "completion": "b"}])
    Path("t.jinja").write_text(models.CHATML)
    for named in ("ChatML", "t.jinja", tiny):
        entrenar.json(
            "init",
            "--model",
            base,
            "--data",
            data,
            "--chat-template",
            named,
            "-o",
            "in/r.yaml",
            "--overwrite",
        )
        assert "<|im_start|>user" in entrenar("validate", "in/r.yaml", "--show", 1).out
    data = ROOT / "recipes/home-tools.jsonl"
    reasons = entrenar.json("init", "--model", base, "--data", data)["reasons"]
    assert {"data.chat_template", "eval.metrics"} <= reasons.keys()
    entrenar.json("validate", "recipe.yaml")


@pytest.mark.parametrize(
    ("changes", "rate"),
    [
        ({}, 5e-4),
        ({"width": 8000}, 2.5e-4),
        ({"steps": 32}, 1e-3),
        ({"steps": 10**6, "batch_size": 512}, 5e-4),
        ({"batch_size": 2}, 2.5e-4),
        ({"lora": LoraConfig(64, 128, ())}, 2.5e-4),
        ({"lora": LoraConfig(64, 32, ())}, 5e-4),
        ({"lr_ratio": 16}, 1.3e-4),
        ({"lora": LoraConfig(16, 32, (), saved=("lm_head",))}, 2e-4),
        ({"lora": None}, 5e-5),
    ],
)
def test_the_rule_of_auto(changes, rate):
    usual = {
        "width": 2000,
        "steps": 1000,
        "batch_size": 8,
        "lora": LoraConfig(16, 32, ()),
        "lr_ratio": 1,
    }
    assert SUPERVISED_RATES.peak(**usual | changes) == pytest.approx(rate, rel=0.05)


def test_a_head_has_a_rate_of_its_own_unless_one_is_given(entrenar, recipe):
    job = recipe(tasks.labelled(8, tasks.one_class), task="classify", optimizer={"warmup_steps": 0})
    for flags, ratio in [
        ([], 2.9),
        (["--lr=1e-3"], 1),
        (["--lr=1e-3", "--set=optimizer.head_lr_ratio=5"], 5),
    ]:
        rate = entrenar.json("train", job, "--overwrite", *flags)["settings"]["optimizer.lr"]
        (head,) = (x for name, x in adapter_weights("runs/job/adapter").items() if "score" in name)
        assert abs(head).max() == pytest.approx(ratio * rate, rel=1e-3)  # Adam's first step, from 0
