"""Axolotl's configurations. The expected prompts and defaults are those in its source."""

from pathlib import Path

import pytest
import transformers

from tests.support import models, tasks
from tests.support.rows import trained_text

ALPACA = [
    {"instruction": "Add.", "input": "1 and 2", "output": "3"},
    {"instruction": "Greet.", "input": "", "output": "Hello", "system": "not read"},
]
TASK = "Below is an instruction that describes a task"
REQUEST = "Write a response that appropriately completes the request."
SHAREGPT = [{"chat": [{"from": "human", "value": " red "}, {"from": "gpt", "value": "blue"}]}]
CHAT = {"type": "chat_template", "field_messages": "chat"}


@pytest.fixture
def config(tiny, tmp_path):
    def write(rows=ALPACA, dataset=None, **keys):
        models.write_rows(tmp_path / "rows.jsonl", rows)
        datasets = [{"path": "rows.jsonl", **(dataset or {"type": "alpaca"})}]
        return {"base_model": str(tiny), "datasets": datasets, "learning_rate": 2e-4, **keys}

    return write


@pytest.fixture
def shown(entrenar, tiny):
    """Returns each row's text under recipe.yaml, with the part of it that is trained."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)

    def show():
        examples = entrenar.json("validate", "recipe.yaml", "--show", 9)["examples"]
        return [(tokenizer.decode(x["input_ids"]), trained_text(tokenizer, x)) for x in examples]

    return show


def test_a_usual_qlora_configuration(entrenar, convert, config):
    keys = {"adapter": "qlora", "load_in_4bit": True, "lora_r": 8, "lora_alpha": 24}
    keys |= {"lora_dropout": 0.1, "lora_target_linear": True, "peft_layers_to_transform": [1]}
    keys |= {"micro_batch_size": 2, "gradient_accumulation_steps": 4, "num_epochs": 2}
    keys |= {"sequence_len": 250, "optimizer": "paged_adamw_8bit", "cosine_min_lr_ratio": 0.1}
    keys |= {"warmup_ratio": 0.2, "flash_attention": True, "wandb_project": None, "bf16": "auto"}
    converted = convert(config(**keys, deepspeed="zero2.json", output_dir="./out"))
    assert converted.has(
        model={"quantize": "nf4"},
        data={"max_length": 250, "overlong": "drop"},
        lora={
            "rank": 8,
            "alpha": 24,
            "dropout": 0.1,
            "target_modules": "all-linear",
            "layers": [1],
        },
        optimizer={"lr": 2e-4, "schedule": "cosine", "min_lr_ratio": 0.1, "warmup_ratio": 0.2},
        training={"batch_size": 8, "epochs": 2, "seed": 42},
        output=str(Path.cwd() / "out"),
    )
    assert list(converted.ignored) == ["flash_attention", "wandb_project", "bf16"]
    assert list(converted.changed) == ["optimizer", "deepspeed"]
    assert entrenar.json("train", "recipe.yaml", "--device", "cpu")["steps"] == 2


@pytest.mark.parametrize(
    ("keys", "sections"),
    [
        ({}, {"lora": False, "optimizer": {"warmup_ratio": 0.03}, "training": {"batch_size": 1}}),
        ({"max_steps": 199}, {"optimizer": {"warmup_steps": 5}}),
        ({"max_steps": 9000}, {"optimizer": {"warmup_steps": 100}}),
        ({"max_steps": 15, "warmup_ratio": 0.1}, {"optimizer": {"warmup_steps": 2}}),
        ({"warmup_steps": 0.1}, {"optimizer": {"warmup_ratio": 0.1, "warmup_steps": None}}),
        ({"warmup_steps": 9, "lr_scheduler": "constant"}, {"optimizer": {"warmup_steps": 0}}),
        ({"cosine_min_lr_ratio": 1}, {"optimizer": {"schedule": "constant"}}),
        ({"batch_size": 12, "micro_batch_size": 4}, {"training": {"batch_size": 12}}),
        ({"sample_packing": True}, {"training": {"batch_unit": "packed"}}),
        ({"train_on_inputs": True}, {"data": {"train_on": "all"}}),
        ({"val_set_size": 0.1, "evals_per_epoch": 1}, {"training": {"eval_every": "epoch"}}),
        ({"tokens": ["<|im_end|>", "<x>"]}, {"model": {"add_tokens": ["<x>"]}}),
        (
            {"wandb_project": "p", "fp16": True},
            {"log": ["wandb"], "precision": {"compute": "fp16"}},
        ),
        ({"adapter": "lora", "lora_r": 4}, {"lora": {"target_modules": ["q_proj", "v_proj"]}}),
    ],
)
def test_keys_and_defaults(convert, config, keys, sections):
    assert convert(config(**keys)).has(**sections)


def test_alpaca_rows_get_alpacas_prompt_and_no_chat_template(convert, config, shown):
    convert(config())
    with_input = f"{TASK}, paired with an input that provides further context. {REQUEST}"
    prompts = [
        f"{with_input}\n\n### Instruction:\nAdd.\n\n### Input:\n1 and 2\n\n### Response:\n",
        f"{TASK}. {REQUEST}\n\n### Instruction:\nGreet.\n\n### Response:\n",
    ]
    answers = ["3<|im_end|>", "Hello<|im_end|>"]
    assert shown() == [(f"<s>{x}{y}", y) for x, y in zip(prompts, answers, strict=True)]


def test_a_type_of_ones_own(convert, config, shown):
    rows = [{"q": "red", "c": "cat", "a": "blue"}, {"q": "green", "a": "dog", "system": "own"}]
    kind = {"field_instruction": "q", "field_input": "c", "field_output": "a"}
    kind |= {"format": "{{{instruction}}} {input}:", "no_input_format": "{instruction}:"}
    convert(config(rows, {"type": kind | {"system_prompt": "{x}", "system_format": "[{system}]"}}))
    texts = ["<s>[{x}]{red} cat:blue<|im_end|>", "<s>[own]green:dog<|im_end|>"]
    assert [text for text, _ in shown()] == texts


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        ({}, "<|im_start|>user\n red <|im_end|>"),
        (
            {"chat_template": "llama3"},
            "<s><|start_header_id|>user<|end_header_id|>\n\nred<|eot_id|>",
        ),
        ({"chat_template": "jinja", "chat_template_jinja": "!" + models.CHATML}, "!<|im_start|>"),
    ],
)
def test_conversations_get_the_template_that_is_named(convert, config, shown, keys, start):
    mappings = {"message_property_mappings": {"role": "from", "content": "value"}}
    convert(config(SHAREGPT, CHAT | mappings | {"roles": {"assistant": ["gpt"]}}, **keys))
    ((text, trained),) = shown()
    assert text.startswith(start)
    assert trained.startswith("blue<|")


@pytest.mark.parametrize(
    ("keys", "kind", "field", "task"),
    [
        ({"rl": "dpo", "rl_beta": 0.3}, "chatml.intel", "question", {"name": "dpo", "beta": 0.3}),
        ({"rl": "orpo", "orpo_alpha": 0.2}, "chat_template.default", "prompt", {"beta": 0.2}),
        ({"rl": "dpo"}, "chatml.default", "instruction", {"name": "dpo"}),
        ({"reward_model": True}, "bradley_terry.chat_template", "input", {"name": "reward"}),
    ],
)
def test_preferences_train_without_dropout(entrenar, convert, config, keys, kind, field, task):
    rows = [{field: x.pop("prompt"), **x} for x in tasks.pairs(3)]
    keys = keys | {"adapter": "lora", "lora_r": 4, "lora_dropout": 0.1}
    converted = convert(config(rows, {"type": kind}, **keys))
    assert converted.has(task=task, lora={"dropout": 0})
    assert "turns all dropout off" in converted.ignored["lora_dropout"]
    assert entrenar.json("validate", "recipe.yaml")["rows"] == 3


def test_pairs_without_a_type_get_no_template(convert, config):
    assert convert(config(tasks.pairs(2), {"type": None}, rl="dpo")).has(
        data={"chat_template": False}
    )


def test_all_linear_layers_are_added_to_those_that_are_named(convert, config):
    keys = {"adapter": "lora", "lora_target_modules": ["q_proj", "model.embed_tokens"]}
    converted = convert(config(**keys, lora_target_linear=True))
    assert converted.has(lora={"target_modules": ["all-linear", "model.embed_tokens"]})


def test_a_stream_is_limited_to_the_rows_that_the_run_may_reach(convert, tiny):
    stream = [{"path": "org/web", "name": "en", "text_column": "body"}]
    converted = convert({"base_model": str(tiny), "pretraining_dataset": stream, "max_steps": 10})
    source = converted.recipe
    assert (source["data.train.hub"], source["data.train.subset"]) == ("org/web", "en")
    assert (source["data.train.limit"], source["data.columns.text"]) == (40, "body")


@pytest.mark.parametrize(
    ("dataset", "keys", "key"),
    [
        (None, {"qat": {"weight_dtype": "int4"}}, "qat"),
        (None, {"optimizer": "muon"}, "optimizer"),
        (None, {"plugins": ["axolotl.integrations.liger.LigerPlugin", "mine.Loss"]}, "plugins"),
        (None, {"unfrozen_parameters": ["lm_head"]}, "unfrozen_parameters"),
        (None, {"s2_attention": True}, "s2_attention"),
        (None, {"processor_type": "AutoProcessor"}, "processor_type"),
        (None, {"tokenizer_config": "org/other"}, "tokenizer_config"),
        (None, {"special_tokens": {"mask_token": "<m>"}}, "special_tokens.mask_token"),
        ({"type": "mine.transform"}, {}, "datasets.0.type"),
        (CHAT | {"roles_to_train": ["user"]}, {}, "datasets.0.roles_to_train"),
        (CHAT | {"roles": {"assistant": ["human"]}}, {}, "datasets.0.roles.assistant"),
        (CHAT | {"roles_to_train": []}, {}, "datasets.0.roles_to_train"),
        (CHAT | {"train_on_eos": "none"}, {}, "datasets.0.train_on_eos"),
        (CHAT | {"message_field_training": "learn"}, {}, "datasets.0.message_field_training"),
        (CHAT, {"test_datasets": [{"path": "rows.jsonl", "type": "alpaca"}]}, "datasets"),
    ],
)
def test_a_key_that_changes_what_is_learned_is_refused(convert, config, dataset, keys, key):
    assert list(convert(config(dataset=dataset, **keys)).unsupported) == [key]
    assert not Path("recipe.yaml").exists()
