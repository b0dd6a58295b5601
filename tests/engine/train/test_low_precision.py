"""Overflow, divergence and quantized bases, through the command."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import models

pytestmark = pytest.mark.slow


def metrics(run="runs/job"):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return Path(folder, "adapter_model.safetensors").read_bytes()


def test_an_overflow_is_skipped_and_the_scale_backs_off_and_recovers(entrenar, recipe, device):
    scaling = {"initial_scale": 2**30, "backoff_factor": 2**-10, "growth_interval": 2}
    job = recipe(
        models.conversations(1),
        optimizer={"lr": 1e-2, "schedule": "constant", "warmup_steps": 0},
        training={"max_steps": 5},
        precision={"compute": "fp16", **scaling},
        device=device,
    )
    outcome = entrenar("train", job, "--json")
    assert json.loads(outcome.out)["skipped_steps"] == 2
    assert "step 2 is skipped" in outcome.err
    assert [(x["loss_scale"], x["skipped"], x["grad_norm"] is None) for x in metrics()] == [
        (2**30, True, True),
        (2**20, True, True),
        (2**10, False, False),
        (2**10, False, False),
        (2**11, False, False),
    ]
    # The skipped steps left no trace, in Adam's moments or in its count of steps.
    calm = "--set", "precision.initial_scale=1024", "--set", "training.max_steps=3"
    entrenar.json("train", job, "-o", "calm", *calm)
    assert weights("calm/adapter") == weights("runs/job/adapter")


def test_a_fixed_scale_that_always_overflows_fails_the_run(entrenar, recipe):
    job = recipe(precision={"compute": "fp16", "initial_scale": 1e9, "dynamic": False})
    assert "every step overflowed" in entrenar.refusal("train", job, status=1)["message"]
    assert [x["loss_scale"] for x in metrics()] == [1e9, 1e9]
    assert not Path("runs/job/adapter").exists()
    entrenar.json("train", job, "--overwrite", "--set", "precision=bf16")
    assert "loss_scale" not in metrics()[0]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_loss_that_is_not_finite_names_its_rows_and_spoils_nothing(
    entrenar, recipe, tiny, precision
):
    model = shutil.copytree(tiny, Path("model").resolve())
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][99] = torch.inf
    save_file(tensors, model / "model.safetensors")
    job = recipe(
        [{"input_ids": [5, token, 6]} for token in (1, 2, 3, 4, 99, 7)],
        model=str(model),
        data={"shuffle": False},
        optimizer={"schedule": "constant", "warmup_steps": 0},
        training={"batch_size": 2},
        precision={"compute": precision} | ({"initial_scale": 8} if precision == "fp16" else {}),
    )
    error = entrenar.refusal("train", job, status=1)
    assert "at step 3, whose rows are in rows.jsonl, lines 5, 6" in error["message"]
    assert (Path(error["file"]).name, len(metrics())) == ("rows.jsonl", 2)
    entrenar.json("train", job, "-o", "short", "--set", "training.max_steps=2")
    assert weights("runs/job/last-good") == weights("short/adapter")


def test_a_qlora_run_is_evaluated_on_its_quantized_base(entrenar, recipe, tiny):
    job = recipe(model={"path": str(tiny), "quantize": "nf4"}, data={"val": "rows.jsonl"})
    trained = entrenar.json("train", job)["eval_loss"]
    scoring = ("eval", "runs/job", "--data", "rows.jsonl", "--device", "cpu")
    assert entrenar.json(*scoring)["loss"] == pytest.approx(trained, abs=1e-6)
    assert 1e-6 < abs(entrenar.json(*scoring, "--precision", "bf16")["loss"] - trained) < 2e-2
    Path("runs/job/adapter/entrenar.json").unlink()
    assert entrenar.json(*scoring)["loss"] != pytest.approx(trained, abs=1e-3)


@pytest.mark.parametrize(("double", "storage"), [(True, torch.uint8), (False, torch.bfloat16)])
def test_a_checkpoint_that_bitsandbytes_saved(entrenar, recipe, tmp_path, double, storage):
    original = models.save_model(tmp_path / "original", hidden_size=64, intermediate_size=320)
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=double,
        bnb_4bit_quant_storage=storage,
    )
    peer = transformers.AutoModelForCausalLM.from_pretrained(
        original, quantization_config=settings, device_map="cpu"
    )
    peer.save_pretrained("saved")
    tokenizer = models.save_tokenizer("saved")
    rows = models.conversations(6)
    job = recipe(rows, model="saved")
    loss = peer.dequantize(torch.float32)(**models.padded_batch(tokenizer, rows)).loss.item()
    assert entrenar.json("train", job)["loss"] == pytest.approx(loss, abs=1e-4)
    assert entrenar.json("generate", "runs/job", "red", "--max-new-tokens", 3)["text"]
    assert "--base" in entrenar.refusal("merge", "runs/job", "-o", "merged")["message"]

    name, tensors = "model.layers.0.mlp.up_proj.weight", load_file("saved/model.safetensors")
    for changes, cause in [
        ({f"{name}.absmax": torch.zeros(3)}, "bytes in"),
        ({f"{name}.quant_state.bitsandbytes__nf4": torch.zeros(3)}, "damaged"),
        ({f"{name}.quant_state.bitsandbytes__nf4": None}, "must be in NF4"),
    ]:
        changed = {key: x for key, x in (tensors | changes).items() if x is not None}
        save_file(changed, "saved/model.safetensors")
        assert cause in entrenar.refusal("train", job, "-o", "other")["message"]
