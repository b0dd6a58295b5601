"""What `init --from` does for every tool."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import transformers
import yaml

from entrenar.importers import TOOLS
from tests.support import models

CONFIGS = {
    "Axolotl": {
        "base_model": "model",
        "datasets": [{"path": "data/train.jsonl", "type": "chat_template"}],
        "adapter": "lora",
        "lora_r": 4,
    },
    "TRL": {"model_name_or_path": "model", "dataset_name": "data", "use_peft": True},
    "LLaMA-Factory": {"model_name_or_path": "model", "dataset": "chats", "stage": "sft"},
    "LLaMA-Factory v1": {"model": "model", "train_dataset": "data/train.jsonl"},
    "mlx-lm": {"model": "model", "data": "data", "iters": 10},
}
# Keys that go into a source, whose comment names only the data set's key, and that say to train.
CARRIED = [
    "dataset_train_split",
    "dataset_config",
    "dataset_dir",
    "max_samples",
    "test",
    "do_train",
    "cpo_alpha",
]
ODD_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    3,
    0.5,
    1e30,
    "",
    "x",
    "a/b",
    "{",
    "\n",
    "\0",
    "x" * 300,
    [],
    ["x"],
    [None],
    [{}],
    {"x": 1},
    [{"x": []}],
]


@pytest.fixture(autouse=True)
def inputs(tiny, tmp_path, hub_server):
    shutil.copytree(tiny, tmp_path / "model")
    (tmp_path / "data").mkdir()
    models.write_rows(tmp_path / "data/train.jsonl", models.conversations(4))
    entry = {
        "file_name": "train.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "messages"},
    }
    (tmp_path / "data/dataset_info.json").write_text(json.dumps({"chats": entry}))


def written(config):
    Path("config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return "config.yaml"


@pytest.mark.parametrize("tool", CONFIGS)
def test_train_points_to_init_whose_recipe_validates_from_any_folder(entrenar, tool):
    message = entrenar.refusal("train", written(CONFIGS[tool]))["message"]
    assert f"a configuration of {tool}, " in message
    assert "`entrenar init --from config.yaml`" in message
    Path("recipes").mkdir()
    assert entrenar.json("init", "--from", "config.yaml", "-o", "recipes/a.yaml")["tool"] == tool
    assert entrenar.json("validate", "recipes/a.yaml")["rows"] == 4


@pytest.mark.parametrize("tool", CONFIGS)
def test_an_unknown_key_is_refused_unless_it_is_empty(convert, tool):
    converted = convert(CONFIGS[tool] | {"learning_rat": 0.1, "novel": None})
    assert "did you mean 'learning_rate'?" in converted.unsupported["learning_rat"]
    assert converted.ignored["novel"] == "it is empty or off"


@pytest.mark.parametrize("tool", CONFIGS)
def test_only_trl_adds_a_load_balancing_loss_unasked(convert, tool):
    transformers.Qwen3MoeConfig(
        num_hidden_layers=1, architectures=["Qwen3MoeForCausalLM"]
    ).save_pretrained("model")
    assert convert(CONFIGS[tool]).has(
        model={"router_aux_loss_coef": "auto" if tool == "TRL" else 0}
    )


@pytest.mark.slow
@pytest.mark.parametrize("tool", CONFIGS)
def test_any_value_of_any_key_is_accounted_for_or_is_a_clear_error(entrenar, tool):
    choose, keys = random.Random(0), sorted({*TOOLS[tool].table.known_keys(), *CONFIGS[tool]})
    for key in keys:
        value = choose.choice(ODD_VALUES)
        for name in reversed(key.split(".")):
            value = {name: value}
        outcome = entrenar(
            "init", "--from", written(CONFIGS[tool] | value), "--json", "--overwrite"
        )
        result = json.loads(outcome.out)
        assert outcome.status in (0, 2), (value, outcome.err)
        if outcome.status == 0 and any(value.values()):
            listed = [x["key"] for name in ("ignored", "changed") for x in result[name]]
            comments = re.findall("# .*", Path("recipe.yaml").read_text())
            assert name in " ".join([*listed, *comments, *CARRIED]), value


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"lora_r": 0}, "lora_r cannot be converted: lora.rank should be greater than"),
        ({"learning_rate": "fast"}, "learning_rate cannot be converted: optimizer.lr should be"),
        ({"num_epochs": "two"}, "num_epochs should be a number"),
        ({"test_datasets": "a.jsonl"}, "test_datasets should be a section of keys"),
    ],
)
def test_a_wrong_value_is_refused_at_its_line(entrenar, keys, cause):
    error = entrenar.refusal("init", "--from", written(CONFIGS["Axolotl"] | keys))
    line = Path("config.yaml").read_text().splitlines()[error["line"] - 1]
    assert (error["message"].startswith(cause), line.startswith(*keys)) == (True, True)


def test_a_repeated_key_has_its_last_value_and_no_secret_is_shown(entrenar):
    text = yaml.safe_dump(CONFIGS["TRL"]) + "lora_r: 2\nlora_r: 4\nhub_token: sesame\n"
    Path("config.yaml").write_text(text)
    outcome = entrenar("init", "--from", "config.yaml")
    assert "hub_token" in outcome.out
    assert "sesame" not in outcome.out + outcome.err + Path("recipe.yaml").read_text()
    assert yaml.safe_load(Path("recipe.yaml").read_text())["lora"]["rank"] == 4


def test_text_from_the_file_cannot_add_a_key_to_the_recipe(entrenar):
    config = CONFIGS["Axolotl"] | {
        "chat_template": "x\ndevice: cuda\u2028device: cuda\x85device: cuda"
    }
    entrenar.json("init", "--from", written(config))
    assert "device" not in yaml.safe_load(Path("recipe.yaml").read_text())


def test_an_unsupported_model_is_refused_until_another_is_named(convert, tiny):
    Path("model/config.json").write_text('{"model_type": "mamba"}')
    assert "mamba" in convert(CONFIGS["Axolotl"]).unsupported["base_model"]
    assert convert(CONFIGS["Axolotl"], "--model", tiny).has(model={"path": str(tiny)})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give either --data FILE or --from CONFIG"),
        (["--from", "config.yaml", "--data", "a.csv"], "--data has no effect with --from"),
        (["--from", "config.yaml", "--template", "dpo"], "--template has no effect"),
        (["--from", "config.yaml", "-o", "config.yaml", "--overwrite"], "input"),
        (["--from", "config.yaml", "-o", "data/train.jsonl"], "it exists"),
        (["--from", "model/config.json"], "no training configuration"),
        (["--from", "absent.yaml"], "No such file"),
    ],
)
def test_a_wrong_call(entrenar, arguments, cause):
    written(CONFIGS["Axolotl"])
    assert cause in entrenar.refusal("init", *arguments)["message"]
