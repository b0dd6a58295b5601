"""Packed and int8 frozen weights, through the command."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from engine.backends.cpu.backend import CpuBackend
from engine.graph import dtypes
from engine.runtime import devices
from tests.support import models
from tests.support.programs import relative_error

pytestmark = pytest.mark.slow
SGD = {"name": "sgd", "lr": 0.05, "schedule": "constant", "warmup_steps": 0}
SIZES = {"hidden_size": 96, "intermediate_size": 200, "initializer_range": 0.08}


@pytest.fixture(scope="module")
def in_bf16(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("bf16"), torch.bfloat16, **SIZES)


@pytest.fixture
def train(entrenar, recipe, tmp_path):
    """Returns the losses of three steps, and the adapter's B factors as one vector."""

    def run(model, quantize="none", device="cpu", **sections):
        model = {"path": str(model), "quantize": quantize}
        path = recipe(
            model=model, device=device, optimizer=SGD, training={"max_steps": 3}, **sections
        )
        entrenar.json("train", path, "-o", "run", "--overwrite")
        lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
        saved = load_file(tmp_path / "run/adapter/adapter_model.safetensors")
        factors = np.concatenate(
            [x.ravel() for name, x in sorted(saved.items()) if "lora_B" in name]
        )
        return [json.loads(line)["loss"] for line in lines], factors

    return run


@pytest.mark.parametrize(
    "lora", [{}, {"dora": True, "dropout": 0.1}, {"target_modules": ["v_proj", "lm_head"]}]
)
def test_weights_kept_in_16_bits_train_as_in_float64(train, in_bf16, lora):
    ours, expected = (train(in_bf16, device=x, lora=lora) for x in ("cpu", "reference"))
    assert max(map(relative_error, ours, expected)) < 2e-5


def test_the_weights_own_dtype_counts_and_not_that_in_the_config(train, tiny, tmp_path):
    config = shutil.copytree(tiny, tmp_path / "mislabelled") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    np.testing.assert_array_equal(train(config.parent)[1], train(tiny)[1])


def test_the_plan_counts_16_bit_weights_once(entrenar, recipe, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256}
    folder = models.save_model(tmp_path / "model", torch.bfloat16, **sizes)
    planned = entrenar.json("plan", recipe(model=str(folder)))["policies"]["save_all"]
    assert planned["weights_bytes"] == pytest.approx(
        (folder / "model.safetensors").stat().st_size, rel=0.01
    )


@pytest.mark.parametrize("sections", [{}, {"lora": {"dora": True}}, {"precision": "bf16"}])
def test_int8_follows_the_exact_run(train, in_bf16, sections):
    (losses, ours), (expected_losses, expected) = (
        train(in_bf16, x, **sections) for x in ("int8", "none")
    )
    assert relative_error(losses, expected_losses) < 3e-3
    assert 1e-3 < relative_error(ours, expected) < 0.1


def test_a_cpu_that_cannot_convert_fp16_holds_such_weights_in_fp32(
    entrenar, recipe, tmp_path, monkeypatch
):
    def weights_bytes():
        return entrenar.json("plan", job)["policies"]["save_all"]["weights_bytes"]

    job = recipe(model=str(models.save_model(tmp_path / "model", torch.float16, **SIZES)))
    halves = weights_bytes()
    monkeypatch.setattr(CpuBackend, "precisions", (dtypes.float32, dtypes.bfloat16))
    assert weights_bytes() == pytest.approx(2 * halves, rel=0.01)


def test_resuming_int8_on_another_instruction_set_warns(entrenar, recipe, tiny, monkeypatch):
    job = recipe(model={"path": str(tiny), "quantize": "int8"})
    assert entrenar("train", job, "--set=training.max_time=0.001s").status == 75
    monkeypatch.setattr(devices.open_device("cpu"), "hardware", "another")
    resumed = entrenar("train", job, "--resume")
    assert re.search("hardware .* to another, so .* within int8's quantization", resumed.err)
    assert entrenar.json("inspect", "runs/job/adapter")["trained_on_int8"]


def test_an_int8_adapter_is_for_the_exact_base(entrenar, train, in_bf16, tmp_path):
    train(in_bf16, "int8")
    rows = models.conversations(10)
    batch = models.padded_batch(models.transformers.AutoTokenizer.from_pretrained(in_bf16), rows)
    expected = models.load(in_bf16, tmp_path / "run/adapter")(**batch).loss.item()
    scores = entrenar.json("eval", "run", "--data", "rows.jsonl")
    assert scores["loss"] == pytest.approx(expected, rel=1e-5)


def test_int8_is_refused_where_it_cannot_run(entrenar, recipe, tiny):
    model = {"path": str(tiny), "quantize": "int8"}
    on_gpu = entrenar.refusal("plan", recipe(model=model, device="cuda"))
    assert "int8 runs only on a CPU, not on cuda" in on_gpu["message"]
    whole = entrenar.refusal("train", recipe(model=model, lora=False))
    assert "int8 needs lora" in whole["message"]
