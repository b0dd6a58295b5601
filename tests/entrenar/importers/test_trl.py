"""TRL's configurations: their recipes against its own scripts, and the keys of its dataclasses."""

import dataclasses
import importlib
from dataclasses import MISSING
from pathlib import Path

import pytest
import transformers
import trl
import yaml
from trl.scripts import grpo

from entrenar.importers import TOOLS
from tests.support import models, tasks
from tests.support.runs import metrics

COMPLETIONS = [{"prompt": x["prompt"], "completion": x["chosen"]} for x in tasks.pairs(40)]
TEXTS = [{"body": x["prompt"] + x["rejected"], "label": 1} for x in tasks.pairs(40)]
LORA = {"use_peft": True, "lora_dropout": 0, "learning_rate": 0.01}
SMALL_BATCH = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
MIN_LR = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 0.004}}


@pytest.fixture
def config(tiny, tmp_path):
    def write(rows, **keys):
        (tmp_path / "data").mkdir(exist_ok=True)
        models.write_rows(tmp_path / "data/train.jsonl", rows)
        return {"model_name_or_path": str(tiny), "dataset_name": "data", **keys}

    return write


def train_in_trl(command, monkeypatch, tmp_path):
    """Runs `trl COMMAND --config config.yaml`, saves its starting adapter, and returns its log."""
    script, logs, train = (
        importlib.import_module(f"trl.scripts.{command}"),
        [],
        transformers.Trainer.train,
    )

    def watched(trainer, **options):
        trainer.model.save_pretrained("start")
        train(trainer, **options)
        logs.extend(line for line in trainer.state.log_history if "loss" in line)

    monkeypatch.setattr(transformers.Trainer, "train", watched)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.Dataset.shuffle", lambda rows, seed: rows)
    script.main(*script.make_parser().parse_args_and_config(["--config", "config.yaml"]))
    return logs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "rows", "keys"),
    [
        ("sft", [x | {"system": "not read"} for x in models.conversations(40)], LORA),
        ("sft", [x | {"input": "not read"} for x in COMPLETIONS], LORA | {"max_length": 12}),
        ("sft", [{"input_ids": [9, i, 7], "completion_mask": [0, 0, 1]} for i in range(40)], LORA),
        ("sft", COMPLETIONS, LORA | SMALL_BATCH | MIN_LR | {"warmup_steps": 0.3, "lora_r": 4}),
        ("sft", COMPLETIONS, LORA | {"completion_only_loss": False, "use_rslora": True}),
        ("sft", TEXTS, LORA | {"dataset_text_field": "body", "max_length": 12, "use_dora": True}),
        (
            "sft",
            COMPLETIONS,
            {"lr_scheduler_type": "constant", "warmup_steps": 3, "weight_decay": 9},
        ),
        ("dpo", tasks.pairs(40), SMALL_BATCH | {"use_peft": True, "learning_rate": 0.003}),
        ("kto", tasks.votes(40), LORA | {"lora_target_modules": "all-linear", "beta": 0.3}),
    ],
)
def test_five_steps_have_trls_losses(
    entrenar, convert, config, monkeypatch, tmp_path, command, rows, keys
):
    keys = keys | {"max_steps": 5, "train_sampling_strategy": "sequential", "logging_steps": 1}
    converted = convert(config(rows, **keys, bf16=False, use_cpu=True, output_dir="theirs"))
    assert converted.has(task={"name": command})
    assert converted.has(data={"shuffle": command == "kto"})  # which TRL shuffles all the same
    theirs = train_in_trl(command, monkeypatch, tmp_path)
    start = ["--set", "lora.init_from=start"] * keys.get("use_peft", False)
    entrenar.json(
        "train", "recipe.yaml", "-o", "ours", "--device", "cpu", "--set=data.shuffle=false", *start
    )
    for ours, name in (("loss", "loss"), ("lr", "learning_rate")):
        expected = [line[name] for line in theirs]
        assert [x[ours] for x in metrics("ours")] == pytest.approx(expected, rel=1e-4)


CONFIGS = {
    "sft": trl.SFTConfig,
    "dpo": trl.DPOConfig,
    "kto": trl.KTOConfig,
    "reward": trl.RewardConfig,
    "grpo": trl.GRPOConfig,
    "distill": trl.DistillationConfig,
}


def defaults_of(*classes):
    fields = (field for kind in classes for field in dataclasses.fields(kind))
    return {x.name: x.default_factory() if x.default is MISSING else x.default for x in fields}


@pytest.mark.slow
@pytest.mark.parametrize("task", CONFIGS)
def test_writing_out_every_default_of_trls_changes_nothing(entrenar, convert, config, task):
    """This checks the table's defaults, and that it knows every key."""
    script = grpo.GRPOScriptArguments if task == "grpo" else trl.ScriptArguments
    defaults = defaults_of(script, trl.ModelConfig, trl.DatasetMixtureConfig, CONFIGS[task])
    needed = {"grpo": {"reward_funcs": ["a.b"]}, "distill": {"teacher_model_name_or_path": "a/b"}}
    keys = config(models.conversations(1), use_peft=True, **needed.get(task, {}))
    short = convert(keys, "--template", task)
    written = convert(defaults | keys | {"save_steps": None}, "--template", task)
    assert (written.status, written.recipe) == (0, short.recipe)
    unread = [x for x in written.ignored if not TOOLS["TRL"].table.verdict(x)[0]]
    for key in unread:  # an unknown key is let through while it is empty, so each is set once
        Path("one.yaml").write_text(yaml.safe_dump(keys | {key: 1}))
        outcome = entrenar("init", "--from", "one.yaml", "--template", task, "--overwrite")
        assert "no such key" not in outcome.out, key


def test_the_defaults_are_trls_and_not_ours(convert, config):
    converted = convert(config(models.conversations(1), use_peft=True))
    assert converted.has(
        data={"train_on": "all", "max_length": 256, "overlong": "truncate"},
        lora={"rank": 16, "alpha": 32, "dropout": 0.05, "target_modules": ["q_proj", "v_proj"]},
        optimizer={"lr": 2e-5, "schedule": "linear", "warmup_steps": 0},
        training={"epochs": 3, "batch_size": 8, "seed": 42},
    )
    assert "the model's context" in converted.changed["max_length"]


def test_grpo_counts_prompts_and_finds_its_rewards(entrenar, convert, config):
    Path("mine").mkdir()
    Path("mine/scores.py").write_text(tasks.REWARDS)
    keys = {
        "reward_funcs": ["mine.scores.letters", "think_format_reward"],
        "reward_weights": [1, 0.5],
    }
    converted = convert(
        config(tasks.prompts(4), **keys, num_generations=4, gradient_accumulation_steps=2)
    )
    assert converted.has(task={"name": "grpo", "max_new_tokens": 512}, training={"batch_size": 4})
    rewards = [(Path(x["name"]).name, x["weight"]) for x in converted.recipe["task.rewards"]]
    assert rewards == [("scores.py:letters", 1), ("recipe_rewards.py:think_format_reward", 0.5)]
    assert entrenar.json("validate", "recipe.yaml")["rows"] == 4


@pytest.mark.parametrize(
    ("keys", "changed", "batch_size"),
    [
        ({"accelerate_config": "zero3"}, "accelerate_config", 64),
        ({"accelerate_config": "mine.yaml"}, "accelerate_config", 8),
        ({"packing": True, "packing_strategy": "wrapped"}, "packing_strategy", 8),
        ({"load_in_4bit": True, "use_peft": True}, "use_bnb_nested_quant", 8),
    ],
)
def test_what_is_only_close_is_said_to_be(convert, config, keys, changed, batch_size):
    converted = convert(config(COMPLETIONS, **keys))
    assert converted.has(training={"batch_size": batch_size})
    assert changed in converted.changed


def test_a_mixture_has_its_files_slices_and_columns(entrenar, convert, config, tmp_path):
    (tmp_path / "hub/org/chats").mkdir(parents=True)
    models.write_rows(tmp_path / "hub/org/chats/train.jsonl", models.conversations(10))
    rows = [x | {"context": "left out"} for x in models.conversations(4)]
    mixture = [
        {"path": "org/chats", "split": "train[:20%]+train[-3:]"},
        {"path": "json", "data_files": {"train": "data/*.jsonl"}, "columns": ["messages"]},
    ]
    converted = convert(config(rows, datasets=mixture, assistant_only_loss=True))
    assert converted.has(data={"train_on": "assistant"})
    assert "dataset_name" in converted.ignored
    assert entrenar.json("validate", "recipe.yaml")["rows"] == 2 + 3 + 4


def test_the_test_split_is_used_only_if_trl_evaluates(convert, config):
    keys = config(COMPLETIONS, eval_steps=2, load_best_model_at_end=True)
    models.write_rows(Path("data/test.jsonl"), COMPLETIONS[:2])
    assert convert(keys).has(data={"val": None})
    converted = convert(keys | {"eval_strategy": "steps"})
    assert converted.has(
        data={"val": str(Path.cwd() / "data/test.jsonl")}, training={"eval_every": 2}
    )
    assert converted.recipe["training.patience"] > 1000
    assert convert(keys | {"eval_strategy": "steps", "eval_steps": None}).has(
        training={"eval_every": 10}
    )


def test_rows_that_cannot_be_read_are_said_to_leave_the_loss_mask_open(convert, tiny):
    converted = convert({"model_name_or_path": str(tiny), "dataset_name": "org/private"})
    assert converted.has(data={"train_on": "all"})
    assert "check task, data.train_on" in converted.changed["dataset_name"]


@pytest.mark.parametrize(
    "keys",
    [
        {"neftune_noise_alpha": 5},
        {"optim": "adafactor"},
        {"lr_scheduler_type": "polynomial"},
        {"loss_type": "dft"},
        {"truncation_mode": "keep_end"},
        {"lora_target_modules": ["nothing"], "use_peft": True},
        {"loss_type": ["ipo"], "beta": 0.1},
        {"cpo_alpha": 1, "simpo_gamma": 1},
        {"top_p": 0.9, "reward_funcs": ["a.b"]},
    ],
)
def test_a_key_that_changes_what_is_learned_is_refused(convert, config, keys):
    assert list(convert(config(COMPLETIONS, **keys)).unsupported) == [next(iter(keys))]
