"""Whole commands on WebGPU, against the CPU back end."""

import json
import subprocess
import sys

import pytest

from engine.backends.webgpu import adapters
from engine.backends.webgpu.gpu import Gpu
from engine.runtime import devices
from tests.support import models
from tests.support.parity import adapter_weights, worst
from tests.support.runs import metrics
from tests.support.webgpu import CRAMPED, own_device

pytestmark = pytest.mark.usefixtures("webgpu")
SGD = {"name": "sgd", "lr": 0.05, "warmup_steps": 0}


@pytest.fixture
def as_on_the_cpu(entrenar):
    def compare(job, tolerance=1e-4):
        results = []
        for device in ("webgpu", "cpu"):
            entrenar.json("train", job, "-o", device, "--device", device)
            flags = ["--device", device]
            scores = entrenar.json("eval", device, "--data", "rows.jsonl", *flags)
            answer = entrenar.json(
                "generate", device, "red cat", "--raw", "--max-new-tokens", 3, *flags
            )
            results.append(([x["loss"] for x in metrics(device)], scores["loss"], answer["text"]))
        (losses, loss, text), (their_losses, their_loss, their_text) = results
        assert len(losses) == 3
        entrenar.json("train", job, "-o", "still", "--device", "cpu", "--lr", 1e-30)
        still = entrenar.json("eval", "still", "--data", "rows.jsonl", "--device", "cpu")["loss"]
        assert abs(still - their_loss) > 10 * tolerance  # so weights that stood still would fail
        assert [*losses, loss] == pytest.approx([*their_losses, their_loss], abs=tolerance)
        assert text == their_text

    return compare


def test_the_first_layers_of_smollm2(as_on_the_cpu, entrenar, recipe, tmp_path):
    """All thirty take minutes on a software driver, so tests.benchmarks.webgpu compares those."""
    layers = {"sources": [{"model": models.SMOLLM2, "layer_range": [0, 2]}]}
    merge = tmp_path / "merge.yaml"
    merge.write_text(json.dumps({"merge_method": "passthrough", "slices": [layers]}))
    entrenar.json("merge", merge, "-o", "short")
    rows = [{"prompt": "The cat", "completion": f" {word}"} for word in ("sleeps", "eats")]
    sections = {"data": {"chat_template": False}, "training": {"epochs": 3}}
    as_on_the_cpu(
        recipe(rows, model="short", optimizer={"lr": 3e-4, "warmup_steps": 0}, **sections),
        1e-3,
    )


def test_a_table_larger_than_a_binding(as_on_the_cpu, recipe, tmp_path):
    """It has 130 MiB, and the rows name tokens at both of its ends."""
    sizes = {
        "vocab_size": 133_000,
        "hidden_size": 256,
        "num_hidden_layers": 1,
        "num_attention_heads": 16,
    }
    model = models.save_model(
        tmp_path / "wide", tie_word_embeddings=True, initializer_range=0.05, **sizes
    )
    rows = [{"input_ids": [5, 132_999, 66_000, 131_072, 7]}]
    as_on_the_cpu(
        recipe(rows, model=str(model), lora=False, optimizer=SGD, training={"epochs": 3}), 1e-3
    )


def test_a_run_within_cramped_limits(as_on_the_cpu, recipe, tiny, monkeypatch):
    backend = devices.open_device(own_device(**CRAMPED))
    monkeypatch.setattr(devices, "_webgpu", lambda index: backend)
    model, lora = (
        {"path": str(tiny), "quantize": "nf4"},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
    )
    as_on_the_cpu(recipe(model=model, lora=lora, optimizer=SGD, training={"batch_size": 4}))
    assert worst(adapter_weights("webgpu/adapter"), adapter_weights("cpu/adapter")) < 1e-4


def test_a_step_sends_back_only_its_metrics(entrenar, recipe, monkeypatch):
    fetched, original = [], Gpu.download
    monkeypatch.setattr(Gpu, "download", lambda *x: fetched.append(x[-1]) or original(*x))

    def bytes_fetched(steps):
        fetched.clear()
        entrenar.json(
            "train", recipe(device="webgpu", training={"max_steps": steps}), "--overwrite"
        )
        return sum(fetched)

    assert bytes_fetched(4) - bytes_fetched(2) == 2 * 8


def test_a_run_names_its_adapter_and_keeps_to_its_plan(recipe, entrenar):
    job = recipe(device="webgpu", checkpoint_policy="binomial")
    command = [sys.executable, "-m", "entrenar_cli", "train", job]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    name, result = adapters.adapters()[0].info["device"], entrenar.json("train", job, "--resume")
    assert name in said
    assert name in result["hardware"]
    assert "error" not in said
    assert (
        0
        < result["peak_bytes"]
        <= result["planned_bytes"]
        == entrenar.json("plan", job)["peak_bytes"]
    )
