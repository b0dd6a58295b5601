"""LLaMA-Factory's configurations, with their dataset_info.json."""

import json
from pathlib import Path

import pytest
import transformers
import yaml

from tests.support import models
from tests.support.rows import turns

ALPACA = [{"instruction": "red", "input": "cat", "output": "blue", "system": "not read"}]
SPEECH = [{"from": "human", "value": "red"}, {"from": "gpt", "value": "blue"}]
PAIR = {"talk": SPEECH[:1], "good": SPEECH[1], "bad": {"from": "gpt", "value": "dog"}}
PAIRS = {"formatting": "sharegpt", "ranking": True}
PAIRS |= {"columns": {"messages": "talk", "chosen": "good", "rejected": "bad"}}


@pytest.fixture
def config(tiny, tmp_path):
    def write(rows=ALPACA, entry=None, **keys):
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / "data/mine.json").write_text(json.dumps(rows))
        described = {"mine.v2": {"file_name": "mine.json", **(entry or {})}, "other": {}}
        (tmp_path / "data/dataset_info.json").write_text(json.dumps(described))
        return {"model_name_or_path": str(tiny), "dataset": "mine.v2", "do_train": True, **keys}

    return write


def test_the_defaults_are_its_own(convert, config):
    assert convert(config()).has(
        task={"name": "sft"},
        data={"train_on": "assistant", "overlong": "truncate"},
        lora={"rank": 8, "alpha": None, "target_modules": "all-linear"},
        optimizer={"lr": 5e-5, "schedule": "linear", "warmup_steps": 0},
        training={"epochs": 3, "batch_size": 8},
        precision={"compute": "fp32"},
    )


@pytest.mark.parametrize(
    ("keys", "sections"),
    [
        ({"finetuning_type": "full", "lora_rank": 4}, {"lora": False}),
        (
            {"lora_target": "q_proj, v_proj,Wqkv"},
            {"lora": {"target_modules": ["q_proj", "v_proj"]}},
        ),
        ({"additional_target": "lm_head"}, {"lora": {"modules_to_save": ["lm_head"]}}),
        ({"quantization_bit": 4, "loraplus_lr_ratio": 16}, {"model": {"quantize": "nf4"}}),
        (
            {"mask_history": True, "default_system": "Hi"},
            {"data": {"train_on": "last", "system": "Hi"}},
        ),
        (
            {"stage": "dpo", "pref_loss": "simpo", "pref_beta": 2},
            {"task": {"name": "simpo", "beta": 2}},
        ),
        ({"stage": "kto", "kto_rejected_weight": 2}, {"task": {"undesirable_weight": 2}}),
        ({"stage": "rm"}, {"task": {"name": "reward"}, "data": {"overlong": "drop"}}),
        (
            {"stage": "pt"},
            {"training": {"batch_unit": "packed"}, "data": {"train": {"format": "text"}}},
        ),
        ({"max_samples": 7, "val_size": 2}, {"data": {"train": {"limit": 7}, "val": 2}}),
    ],
)
def test_keys(convert, config, keys, sections):
    assert convert(config(**keys)).has(**sections)


@pytest.mark.parametrize(
    ("row", "entry", "expected"),
    [
        (ALPACA[0], {}, turns("red\ncat", "blue")),
        (
            {"q": "red", "a": "blue", "input": "x"},
            {"columns": {"prompt": "q", "response": "a"}},
            turns("red", "blue"),
        ),
        (
            {"q": "red", "a": "blue", "h": [["cat", "dog"]]},
            {"columns": {"prompt": "q", "response": "a", "history": "h"}},
            turns("cat", "dog", "red", "blue"),
        ),
        ({"conversations": SPEECH}, {"formatting": "sharegpt"}, turns("red", "blue")),
    ],
)
def test_a_row_becomes_the_conversation_that_it_is_there(
    entrenar, convert, config, tiny, row, entry, expected
):
    convert(config([row], entry))
    (ours,) = entrenar.json("validate", "recipe.yaml", "--show", 1)["examples"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    assert (ours["input_ids"], ours["labels"]) == models.label(tokenizer, expected["messages"])


def test_its_default_template_and_its_pairs(entrenar, convert, config):
    convert(config([PAIR], PAIRS, stage="dpo", template="default"))
    shown = entrenar("validate", "recipe.yaml", "--show", 1).out
    for answer in ("blue", "dog"):
        assert f"Human: red<|im_end|>\nAssistant:⟦{answer}<|im_end|>⟧" in shown


def test_a_json_configuration_in_a_subfolder_finds_the_data(entrenar, config, monkeypatch):
    Path("examples/lora").mkdir(parents=True)
    Path("examples/lora/job.json").write_text(json.dumps(config(), indent="\t"))
    monkeypatch.chdir("examples")
    entrenar.json("init", "--from", "lora/job.json")
    assert entrenar.json("validate", "recipe.yaml")["rows"] == 1


@pytest.mark.parametrize(
    ("entry", "keys", "key"),
    [
        ({}, {"finetuning_type": "freeze"}, "finetuning_type"),
        ({}, {"stage": "ppo"}, "stage"),
        ({}, {"use_galore": True}, "use_galore"),
        ({}, {"stage": "dpo", "pref_loss": "ipo"}, "pref_loss"),
        ({}, {"dataset": None, "template": "qwen"}, "dataset"),
        (
            {"columns": {"prompt": "q", "images": "i"}},
            {},
            "dataset_info.json.mine.v2.columns.images",
        ),
        ({"tags": {"user_tag": "gpt"}}, {}, "dataset_info.json.mine.v2.tags.user_tag"),
    ],
)
def test_a_key_that_changes_what_is_learned_is_refused(convert, config, entry, keys, key):
    assert list(convert(config(entry=entry, **keys)).unsupported) == [key]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"dataset": "mine"}, "did you mean 'mine.v2'?"), ({"dataset_dir": "x"}, "x has none")],
)
def test_a_data_set_that_is_not_described(entrenar, config, keys, cause):
    Path("config.yaml").write_text(yaml.safe_dump(config(**keys)))
    error = entrenar.refusal("init", "--from", "config.yaml")
    assert (cause in error["message"], error["line"] > 0) == (True, True)


def test_the_v1_trainer(entrenar, convert, config, tiny):
    config()
    Path("sets.yaml").write_text("mine: {path: data/mine.json, source: local, converter: alpaca}")
    keys = {
        "model": str(tiny),
        "train_dataset": "sets.yaml",
        "peft_config": {"name": "lora", "r": 4},
    }
    assert convert(keys | {"global_batch_size": 6, "micro_batch_size": 2}).has(
        lora={"rank": 4, "alpha": 16, "dropout": 0.05},
        optimizer={"lr": 1e-4, "weight_decay": 0.01, "schedule": "constant", "warmup_steps": 0},
        training={"batch_size": 6, "epochs": 3},
    )
    assert "user\nredcat<|im_end|>" in entrenar("validate", "recipe.yaml", "--show", 1).out
