"""Other spellings of a recipe's values, and characters that cannot be seen."""

from pathlib import Path

import jsonschema
import pytest
import yaml

from entrenar.recipe.json_schema import json_schema
from entrenar.recipe.loading import load_recipe

SAME = {
    "training: {epochs: 3.0, seed: '7', max_steps: 1.0e+3}": (
        "training: {epochs: 3, seed: 7, max_steps: 1000}"
    ),
    "training: {micro_tokens: AUTO, deterministic: 'True'}": "training: {deterministic: true}",
    "data: {train: a.csv, max_length: '1024', val: '0.2', chat_template: 'false'}": (
        "data: {train: a.csv, max_length: 1024, val: 0.2, chat_template: false}"
    ),
    "data: {train: {path: a.csv, limit: '5.0', format: TEXT}, overlong: Drop}": (
        "data: {train: {path: a.csv, limit: 5, format: text}, overlong: drop}"
    ),
    "optimizer: {name: AdamW, lr: '2e-4', betas: ['0.8', 0.9]}": (
        "optimizer: {lr: 0.0002, betas: [0.8, 0.9]}"
    ),
    "lora: {target_modules: q_proj, modules_to_save: norm, rank_pattern: {q_proj: '4'}}": (
        "lora: {target_modules: [q_proj], modules_to_save: [norm], rank_pattern: {q_proj: 4}}"
    ),
    "lora: {target_modules: All-Linear}": "lora: true",
    "{device: CUDA:1, precision: BF16, checkpoint_policy: SAVE_ALL, log: WandB, export: Q8_0}": (
        "{device: cuda:1, precision: bf16, checkpoint_policy: save_all, log: [wandb],"
        " export: [q8_0]}"
    ),
    "task: {name: GRPO, rewards: JSON}": "task: {name: grpo, rewards: [json]}",
    "{export: {type: f16}, gates: {loss: {max: '2'}}}": "{export: [f16], gates: {loss: {max: 2}}}",
}
WRONG = [
    *(f"training: {{batch_size: {x}}}" for x in ("2.5", "'2.5'", "true", "'two'", "[2]", "''")),
    "training: {deterministic: 1}",
    "optimizer: {lr: 'nan'}",
    "optimizer: {betas: 0.9}",
    "log: comet",
]


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft202012Validator(json_schema())


def written(change):
    document = {"model": "a/b", "data": {"train": "a.csv"}} | yaml.safe_load(change)
    Path("job.yaml").write_text(yaml.safe_dump(document))
    return document


@pytest.mark.parametrize("spelling", SAME)
def test_other_spellings_mean_the_same(entrenar, validator, spelling):
    validator.validate(written(spelling))
    loaded = load_recipe(Path("job.yaml")).recipe.model_dump()
    written(SAME[spelling])
    assert repr(loaded) == repr(load_recipe(Path("job.yaml")).recipe.model_dump())


@pytest.mark.parametrize("change", WRONG)
def test_what_could_mean_something_else_is_refused(entrenar, validator, change):
    assert not validator.is_valid(written(change))
    assert entrenar.refusal("validate", "job.yaml")["file"] == "job.yaml"


def test_flags_are_read_as_a_recipe_is(entrenar, recipe, tiny):
    rows = [{"prompt": "red", "completion": "cat"}]
    raw = entrenar.json("validate", recipe(rows, data={"chat_template": False}), "--show", 1)
    job = recipe(rows, device="CPU")
    assert entrenar.json("validate", job, "--show", 1, "--set=data.chat_template=false") == raw
    assert entrenar.json("validate", job, "--show", 1) != raw
    entrenar.json("generate", tiny, "red", "--device=CPU", "--precision=FP32", "--max-new-tokens=1")


@pytest.mark.parametrize(
    ("text", "line", "character"),
    [
        ("model:\xa0 a\ndata:\n  train: a.csv", 1, "U+00A0 (no-break space)"),
        ("model: a\ndata:\n\xa0\xa0train: a.csv", 3, "U+00A0"),
        ("model: a\ndata:\n  train: a.csv\u200b", 3, "U+200B"),
        ("model: a\nlog:\n  -\u3000wandb", 3, "U+3000"),
        ("model: a\ndata:\n  train\xa0: a.csv", 3, "U+00A0"),
        ("model: a\n\ndata: \x1b", 3, "U+001B"),
    ],
)
def test_an_invisible_character_is_named_with_its_line(entrenar, text, line, character):
    Path("job.yaml").write_text(text)
    error = entrenar.refusal("validate", "job.yaml")
    assert (error["line"], character in error["message"]) == (line, True), error


@pytest.mark.parametrize("prose", ["a\x85b", "Note:\xa0a\u2028 b\n\x85"])
def test_a_system_prompt_keeps_every_character(entrenar, recipe, prose):
    job = recipe(training={"max_steps": 1})
    entrenar.json("train", job, f"--set=data.system={prose}")
    assert yaml.safe_load(Path("runs/job/recipe.yaml").read_text())["data"]["system"] == prose
    assert load_recipe(Path("runs/job/recipe.yaml")).recipe.data.system == prose


def test_prose_may_hold_them_as_they_are(entrenar):
    Path("job.yaml").write_text("model: a\ndata:\n  train: a.csv\n  system: Oui\xa0! a\x85b\xa0")
    assert load_recipe(Path("job.yaml")).recipe.data.system == "Oui\xa0! a\x85b\xa0"
