"""Checkpoints as they are published: wrapped, with unused tensors, in FP8, or too large to load."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from engine.graph import dtypes
from engine.models.runnable import open_runnable
from engine.runtime.devices import open_device
from tests.benchmarks import shapes
from tests.support import families, models
from tests.support.parity import our_logits, their_logits
from tests.support.programs import relative_error

pytestmark = pytest.mark.slow

IDS = list(range(5, 29))
QWEN, GEMMA4 = "qwen3.5, multimodal", "gemma4, multimodal"


def edit_config(model, **changes):
    path = Path(model, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_tensors(model, added):
    save_file(
        tensors := load_file(model / "model.safetensors") | added, model / "model.safetensors"
    )
    return tensors


@pytest.mark.parametrize(
    ("name", "unused"),
    [
        (QWEN, "mtp.layers.0.self_attn.q_proj.weight"),
        (GEMMA4, "model.language_model.layers.3.self_attn.k_proj.weight"),
    ],
)
def test_merging_keeps_other_towers_and_unused_tensors(entrenar, recipe, tmp_path, name, unused):
    model = families.save(tmp_path / "model", name, torch.bfloat16)
    before = add_tensors(model, {unused: torch.randn(4, 32)})
    entrenar.json("train", recipe(model="model", optimizer={"lr": 0.01}, export=["merged"]))
    after = load_file("runs/job/model/model.safetensors")
    assert {x: (y.shape, y.dtype) for x, y in after.items()} == {
        x: (y.shape, y.dtype) for x, y in before.items()
    }
    changed = {x for x in before if not torch.equal(before[x], after[x])}
    modules = models.load(model).model.language_model.named_modules(prefix="model.language_model")
    assert changed == {f"{x}.weight" for x, layer in modules if isinstance(layer, torch.nn.Linear)}


@pytest.mark.parametrize(("name", "module"), [(QWEN, "linear_attn"), ("lfm2", "conv")])
def test_peft_loads_a_saved_module_that_has_parts(entrenar, recipe, tmp_path, name, module):
    families.save(tmp_path / "model", name)
    job = recipe(model="model", lora={"modules_to_save": [module]}, optimizer={"lr": 0.01})
    entrenar.json("train", job)
    expected = their_logits(models.load_by_its_card("runs/job/adapter"), ids := [0, 5, 9, 7, 30])
    assert relative_error(our_logits("runs/job", ids), expected) < 1e-5


@pytest.mark.parametrize("method", ["linear", "slerp", "ties", "dare_ties", "model_stock"])
def test_convolutions_are_merged(entrenar, tmp_path, method):
    name = "model.layers.0.conv.conv.weight"
    base = load_file(families.save(tmp_path / "base", "lfm2") / "model.safetensors")[name]
    for copy in ("a", "b"):
        add_tensors(families.save(tmp_path / copy, "lfm2"), {name: 2 * base})
    flags = ["--base", "base"] * (method not in ("linear", "slerp"))
    flags += ["--density", 1] * method.endswith("ties")
    entrenar.json("merge", "a", "b", "--method", method, *flags, "-o", "merged")
    factor = 3 if method == "dare_ties" else 2  # which adds the changes up, as in mergekit
    torch.testing.assert_close(load_file("merged/model.safetensors")[name], factor * base)


def test_an_adapter_of_the_text_only_class(entrenar, recipe, tmp_path):
    """Its keys lack language_model, so PEFT would leave it out under the other class."""
    model = families.save(tmp_path / "model", QWEN)
    text_only = transformers.AutoModelForCausalLM.from_pretrained(model)
    options = {"rank_pattern": {r"model\.layers\.0\.mlp\.up_proj": 2}, "init_lora_weights": False}
    options |= {
        "modules_to_save": ["model.norm"],
        "exclude_modules": ["model.layers.2.mlp.up_proj"],
    }
    peer = get_peft_model(text_only, LoraConfig(target_modules="all-linear", **options))
    peer.save_pretrained("adapter")
    expected = their_logits(peer, IDS)
    assert relative_error(our_logits("adapter", IDS), expected) < 1e-5

    job = recipe(model="model", lora={"init_from": "adapter"}, optimizer={"lr": 1e-9})
    entrenar.json("train", job)
    assert (
        relative_error(their_logits(models.load_by_its_card("runs/job/adapter"), IDS), expected)
        < 1e-5
    )
    with pytest.raises(ValueError, match="not found in the base model"):
        PeftModel.from_pretrained(peer.unload(), "runs/job/adapter")

    entrenar.json("quantize", "model", "-o", "base.gguf", "--type", "f16")
    on_gguf, on_its_base = (
        entrenar.json("eval", "runs/job", "--data", "rows.jsonl", "--base", x)["loss"]
        for x in ("base.gguf", "model")
    )
    assert on_gguf == pytest.approx(on_its_base, 1e-3)


def save_in_fp8(model, block):
    """With a scale for each block of a matrix, or one for all of it."""
    added = {}
    for name, weight in load_file(model / "model.safetensors").items():
        if name.endswith("_proj.weight") and "language_model" in name:
            height, width = block or weight.shape
            blocks = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            added[name] = (blocks / scales).to(torch.float8_e4m3fn).reshape(weight.shape)
            added[f"{name}_scale_inv"] = scales[:, 0, :, 0].clone() if block else scales.reshape(())
            if not block:
                added[name.replace("weight", "activation_scale")] = torch.ones(())
    add_tensors(model, added)
    scheme = "dynamic" if block else "static"
    quant = {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": scheme}
    edit_config(model, quantization_config=quant)


@pytest.mark.parametrize("block", [[8, 4], None])
def test_fp8_is_dequantized_as_in_transformers(entrenar, recipe, tmp_path, block):
    model = families.save(tmp_path / "model", "ministral3, multimodal")
    exact = their_logits(models.load(model), IDS)
    save_in_fp8(model, block)
    expected = their_logits(models.load(model), IDS)  # on a CPU, it dequantizes
    assert 0.01 < relative_error(expected, exact) < 0.5
    assert relative_error(our_logits(model, IDS), expected) < 1e-5
    assert entrenar.json("inspect", model)["type"] == "fp8"

    entrenar.json("train", recipe(model="model", optimizer={"lr": 0.01}, export=["merged"]))
    assert "quantization_config" not in Path("runs/job/model/config.json").read_text()
    merged = their_logits(models.load("runs/job/model"), IDS)
    assert relative_error(our_logits("runs/job", IDS), merged) < 1e-5

    edit_config(model, quantization_config={"quant_method": "fp8", "weight_block_size": [3, 3]})
    if block:
        assert (
            "does not fit weight_block_size" in entrenar.refusal("validate", "job.yaml")["message"]
        )


def test_the_per_layer_table_is_never_loaded(entrenar, recipe, tmp_path):
    def planned(rows):
        model = families.save(tmp_path / "model", GEMMA4, vocab_size_per_layer_input=rows)
        return entrenar.json("train", recipe(model=str(model)), "--dry-run")["peak_bytes"]

    assert planned(328) == planned(20_000)
    model = open_runnable("model").load(open_device("cpu"), dtypes.float32)
    assert model.model.per_layer.embed_tokens_per_layer.table.weight.data is None

    families.save(tmp_path / "small", GEMMA4)
    job = recipe(model={"path": "small", "add_tokens": [f"<{i}>" for i in range(30)]})
    message = entrenar.refusal("train", job)["message"]
    assert "model.add_tokens: this model's per-layer embeddings have no row to spare" in message


@pytest.mark.parametrize(("name", "weights"), [("qwen3.5-27b", 26.9e9), ("gemma4-31b", 30.7e9)])
def test_a_large_model_is_planned_from_its_config_alone(entrenar, recipe, tmp_path, name, weights):
    model = shapes.save_config(tmp_path / "model", name)
    job = recipe([{"input_ids": [7] * 300}], model=str(model), precision="bf16")
    plan = entrenar.json("plan", job, "--device", "cuda", "--memory", "80GiB")
    assert plan["policies"]["save_all"]["weights_bytes"] == pytest.approx(2 * weights, 0.02)


@pytest.mark.parametrize(
    ("name", "quantize", "gib"), [("qwen3-30b-a3b", "nf4", 24), ("gpt-oss-20b", "none", 16)]
)
def test_a_large_mixture_of_experts_fits_one_card(entrenar, recipe, tmp_path, name, quantize, gib):
    model = {"path": str(shapes.save_config(tmp_path / "model", name)), "quantize": quantize}
    job = recipe([{"input_ids": [7] * 2048}], model=model)
    plan = entrenar.json("plan", job, "--device", "cuda", "--memory", f"{gib}GiB")
    assert gib - 4 < plan["peak_bytes"] / 2**30 < gib


@pytest.mark.parametrize(
    ("config", "needed"),
    [
        ({"model_type": "deepseek_v3"}, "latent attention"),
        ({"model_type": "granitemoehybrid", "num_hidden_layers": 2}, "Mamba-2 layers"),
        ({"model_type": "qwen4_text"}, "hyper-connections and sparse attention"),
        ({"model_type": "deberta-v2"}, "disentangled attention"),
    ],
)
def test_a_model_is_refused_with_what_it_needs(entrenar, recipe, config, needed):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    message = entrenar.refusal("train", recipe(model="model"))["message"]
    assert f"'{config['model_type']}" in message
    assert f"this model needs {needed}," in message


@pytest.mark.parametrize(
    ("name", "slices", "cause"),
    [
        (GEMMA4, [[[0, 2]], [[0, 4]]], "per-layer embeddings cannot be restacked"),
        ("gemma4, unified", [[[0, 2]], [[0, 1]]], "cannot describe layers in this order"),
        ("lfm2", [[[0, 2], [1, 3]]], "are of different kinds"),
    ],
)
def test_layers_that_cannot_be_merged(entrenar, tmp_path, name, slices, cause):
    families.save(tmp_path / "model", name)
    shutil.copytree("model", "copy")
    sources = (zip(("model", "copy"), part, strict=False) for part in slices)
    parts = [{"sources": [{"model": x, "layer_range": y} for x, y in part]} for part in sources]
    method = {"merge_method": "passthrough"}
    if len(slices) == 1:
        method = {"merge_method": "linear", "parameters": {"weight": 1}}
    Path("m.yaml").write_text(json.dumps({**method, "slices": parts}))
    assert cause in entrenar.refusal("merge", "m.yaml", "-o", "merged")["message"]
    assert not Path("merged").exists()
