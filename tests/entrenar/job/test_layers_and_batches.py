"""The recipe's keys for chosen layers, packed batches, and Adam without bias correction."""

import numpy as np
import pytest
from peft import LoraConfig, get_peft_model

from tests.support import models
from tests.support.parity import adapter_weights
from tests.support.runs import assert_same, metrics


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=11)


@pytest.mark.parametrize(
    ("lora", "peft"),
    [
        (
            {"target_modules": ["q_proj", "up_proj"], "layers": [1, 3]},
            {"layers_to_transform": [1, 3]},
        ),
        ({"target_modules": ["v_proj"], "layers": {"last": 2}}, {"layers_to_transform": [9, 10]}),
        ({"target_modules": ["v_proj"], "layers": {"last": 99}}, {}),
        ({"target_modules": r"model\.layers\.1\d?\.(mlp\..*_proj|self_attn\.[qk]_proj)"}, {}),
    ],
)
def test_the_adapted_layers_are_pefts(entrenar, recipe, deep, lora, peft):
    entrenar.json("train", recipe(model=str(deep), lora=lora), "-o", "run")
    config = LoraConfig(target_modules=lora["target_modules"], **peft)
    expected = models.adapter_tensors(get_peft_model(models.load(deep), config))
    loaded = models.adapter_tensors(models.load(deep, "run/adapter", is_trainable=True))
    assert adapter_weights("run/adapter").keys() == expected.keys() == loaded.keys()


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"lora": {"layers": [2]}}, "the model's layers are 0 to 1"),
        ({"lora": {"layers": 2}}, "such as {last: 16}"),
        ({"lora": {"layers": [0], "target_modules": ["lm_head"]}}, "none of lora.target_modules"),
        ({"lora": {"target_modules": "q_proj|v_proj"}}, "matches the whole path of no layer"),
        ({"lora": {"target_modules": "(q_proj"}}, "lora.target_modules"),
        ({"optimizer": {"schedule": "constant", "min_lr_ratio": 0.1}}, "with a constant schedule"),
        ({"optimizer": {"name": "sgd", "bias_correction": False}}, "has no effect with sgd"),
        ({"task": "dpo", "training": {"batch_unit": "packed"}}, "has no effect with the task dpo"),
    ],
)
def test_a_wrong_key(entrenar, recipe, sections, cause):
    assert cause in entrenar.refusal("validate", recipe(**sections))["message"]


def test_other_layers_than_those_of_the_adapter_to_continue(entrenar, recipe, tiny_adapter):
    job = recipe(lora={"init_from": str(tiny_adapter), "layers": [1]})
    assert "differs from that of lora.init_from" in entrenar.refusal("validate", job)["message"]


def test_a_packed_batch_has_the_rows_that_fill_it_and_resumes(entrenar, recipe, stopped):
    rows = [{"input_ids": [5 + i] * (8, 24)[i % 2]} for i in range(24)]
    training = {"batch_size": 3, "batch_unit": "packed"}
    job = recipe(rows, data={"max_length": 32}, training=training)
    entrenar.json("train", job, "-o", "whole")
    assert np.mean([x["tokens"] for x in metrics("whole")]) == 3 * 32
    stopped(job, "-o", "run", call=3)
    entrenar.json("train", job, "-o", "run", "--resume")
    assert_same("run")


def test_without_bias_correction_adams_first_step_is_larger(entrenar, recipe):
    """It is (1 - β1) g / sqrt((1 - β2) g²), where the corrected one is g / |g|."""
    for is_corrected, size in ((True, 1), (False, 0.1 / 0.001**0.5)):
        optimizer = {"lr": 0.01, "bias_correction": is_corrected, "eps": 1e-20}
        job = recipe(optimizer=optimizer, training={"max_steps": 1})
        entrenar.json("train", job, "-o", "run", "--overwrite")
        updates = [x for name, x in adapter_weights("run/adapter").items() if "lora_B" in name]
        assert np.abs(updates[0]) == pytest.approx(0.01 * size, rel=1e-4)
