"""mlx-lm's configurations."""

from pathlib import Path

import pytest

from tests.support import models
from tests.support.parity import adapter_weights
from tests.support.rows import turns


@pytest.fixture
def config(tiny, tmp_path):
    (tmp_path / "data").mkdir()
    for split in ("train", "valid", "test"):
        models.write_rows(tmp_path / f"data/{split}.jsonl", models.conversations(4, len(split)))
    return {"model": str(tiny), "train": True, "data": "data"}


def test_the_defaults_are_its_own(convert, config):
    assert convert(config | {"model": "org/unreachable"}).has(
        data={"train_on": "all", "val": str(Path.cwd() / "data/valid.jsonl"), "test": None},
        lora={"rank": 8, "alpha": 160, "target_modules": "all-linear", "layers": {"last": 16}},
        optimizer={"name": "adam", "lr": 1e-5, "bias_correction": False, "clip": 0},
        training={"batch_size": 4, "max_steps": 1000, "eval_every": 200, "save_every": 100},
    )


def test_iterations_are_micro_batches_and_only_the_last_layers_are_adapted(
    entrenar, convert, config
):
    keys = {
        "iters": 7,
        "batch_size": 1,
        "grad_accumulation_steps": 3,
        "num_layers": 1,
        "test": True,
    }
    keys |= {"lora_parameters": {"keys": ["self_attn.q_proj"], "rank": 4, "scale": 2.5}}
    assert convert(config | keys | {"mask_prompt": True, "adapter_path": "out"}).has(
        data={"train_on": "last"},
        lora={"alpha": 10},
        optimizer={"schedule": "constant", "warmup_steps": 0},
        training={"batch_size": 3, "max_steps": 2},
    )
    assert "test" in entrenar.json("train", "recipe.yaml", "--device", "cpu")
    adapted = {name.partition(".lora_")[0] for name in adapter_weights("out/adapter")}
    assert adapted == {"base_model.model.model.layers.1.self_attn.q_proj"}


@pytest.mark.parametrize(
    ("keys", "optimizer"),
    [
        ({"optimizer": "adamw"}, {"weight_decay": 0.01, "bias_correction": False}),
        (
            {
                "optimizer_config": {
                    "adam": {"betas": [0.8, 0.9], "bias_correction": True},
                    "muon": {"x": 1},
                }
            },
            {"betas": [0.8, 0.9], "bias_correction": True},
        ),
        (
            {
                "lr_schedule": {
                    "name": "cosine_decay",
                    "warmup": 100,
                    "arguments": [1e-4, 900, 1e-5],
                }
            },
            {"lr": 1e-4, "schedule": "cosine", "warmup_steps": 100, "min_lr_ratio": 0.1},
        ),
        (
            {"lr_schedule": {"name": "linear_schedule", "arguments": [1e-4, 0, 1000]}},
            {"schedule": "linear", "warmup_steps": 0, "min_lr_ratio": 0},
        ),
    ],
)
def test_the_optimizer(convert, config, keys, optimizer):
    converted = convert(config | keys)
    assert converted.has(optimizer=optimizer)
    assert "lr_schedule.arguments" not in converted.changed


def test_a_completion_comes_before_messages(entrenar, convert, config):
    row = {"prompt": "green", "completion": "dog", "system": "cat", **turns("red", "blue")}
    for split in ("train", "valid"):
        models.write_rows(Path(f"data/{split}.jsonl"), [row])
    convert(config)
    shown = entrenar("validate", "recipe.yaml", "--show", 1).out
    assert [x for x in ("green", "dog", "cat", "blue") if x in shown] == ["green", "dog"]


def test_an_hf_dataset_has_its_default_slices(entrenar, convert, config, tmp_path):
    (tmp_path / "hub/org/bills").mkdir(parents=True)
    rows = [{"bill": f"red {i}", "summary": "blue"} for i in range(20)]
    models.write_rows(tmp_path / "hub/org/bills/train.jsonl", rows)
    entry = {"path": "org/bills", "prompt_feature": "bill", "completion_feature": "summary"}
    convert(config | {"hf_dataset": entry})
    assert "16 rows" in (log := entrenar("validate", "recipe.yaml").err)
    assert "val    2 rows" in log


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ({"fine_tune_type": "full", "num_layers": 1}, "num_layers"),
        ({"optimizer": "muon"}, "optimizer"),
        ({"lr_schedule": {"name": "step_decay", "arguments": [1, 2, 3]}}, "lr_schedule"),
        ({"resume_adapter_file": "adapters.safetensors"}, "resume_adapter_file"),
        ({"model": "mlx-community/Model-4bit"}, "model"),
    ],
)
def test_a_key_that_changes_what_is_learned_is_refused(convert, config, keys, key):
    assert list(convert(config | keys).unsupported) == [key]
