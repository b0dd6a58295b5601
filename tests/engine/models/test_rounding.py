"""A small update survives every way of storing a model."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.formats import weights as streaming
from entrenar.choices import MergeMethod
from tests.support import families, models

SIZES = {"hidden_size": 128, "intermediate_size": 256}


def tensors(path):
    """Of a folder, or of a GGUF file as the gguf package decodes it."""
    if Path(path).is_dir():
        return load_file(Path(path, "model.safetensors"))
    found = gguf.GGUFReader(path).tensors
    return {x.name: torch.tensor(gguf.dequantize(x.data, x.tensor_type)) for x in found}


def flat(weights):
    return torch.cat([x.double().flatten() for _, x in sorted(weights.items())])


def kept(stored, exact, base):
    """The projection of the stored change on the exact one."""
    stored, exact, base = (flat(tensors(x)) for x in (stored, exact, base))
    return ((stored - base) @ (exact - base) / (exact - base).square().sum()).item()


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A base in bf16, two adapters that hardly change it, and the first as PEFT merges it."""
    folder = tmp_path_factory.mktemp("rounding")
    base = models.save_model(folder / "base", torch.bfloat16, **SIZES)
    adapter = models.save_adapter(folder / "adapter", base, spread=3e-4)
    models.save_adapter(folder / "other", base, spread=3.3e-4)
    shutil.copytree(base, folder / "exact")
    models.load(base, adapter).merge_and_unload().save_pretrained(folder / "exact")
    return folder


@pytest.fixture(autouse=True)
def here(entrenar, family):
    for member in family.iterdir():
        Path(member.name).symlink_to(member)


def test_rounding_to_nearest_would_lose_this_update():
    Path("nearest").mkdir()
    save_file(
        {name: x.bfloat16() for name, x in tensors("exact").items()}, "nearest/model.safetensors"
    )
    assert kept("nearest", "exact", "base") < 0.3


@pytest.mark.parametrize(
    "arguments",
    ["adapter", "adapter --dtype fp16", "adapter --seed 1", "exact --dtype bf16"],
)
def test_a_merged_model_keeps_the_update_and_the_bits_of_other_weights(entrenar, arguments):
    entrenar.json("merge", *arguments.split(), "-o", "merged")
    assert kept("merged", "exact", "base") == pytest.approx(1, abs=0.05)
    merged, exact = tensors("merged"), tensors("exact")
    for name, values in exact.items():
        held = values.to(merged[name].dtype) == values
        assert torch.equal(merged[name][held].float(), values[held])


@pytest.mark.parametrize("method", [x for x in MergeMethod if x != "passthrough"])
def test_every_method_keeps_the_update(entrenar, method):
    for dtype in ("fp32", "bf16"):
        entrenar.json(
            "merge", "adapter", "other", "--method", method, "--dtype", dtype, "-o", dtype
        )
    assert kept("bf16", "fp32", "base") == pytest.approx(1, abs=0.05)


def test_a_share_of_a_merged_model_is_not_rounded_by_the_same_noise_again(entrenar):
    entrenar.json("merge", "adapter", "-o", "1")
    for number in (1, 2, 3):
        entrenar.json("merge", number, "base", "-o", number + 1)
        assert kept(str(number + 1), str(number), "base") == pytest.approx(0.5, abs=0.1)


def test_the_mean_of_equal_weights_is_that_weight(entrenar):
    for name in "abc":
        shutil.copytree("base", name)
    entrenar.json("merge", *"abc", "base", "--weights", "0.7,1.1,0.3,1.3", "-o", "mean")
    assert torch.equal(flat(tensors("mean")), flat(tensors("base")))


def test_the_result_depends_on_the_seed_but_not_on_the_pieces(entrenar, monkeypatch):
    def merged(*flags):
        entrenar.json("merge", "exact", "--dtype", "bf16", "-o", "merged", "--overwrite", *flags)
        return Path("merged/model.safetensors").read_bytes()

    first = merged()
    assert merged("--seed", 1) != first
    monkeypatch.setattr(streaming, "CHUNK_SIZE", 3000)
    assert merged("--device", "reference") == first


@pytest.mark.parametrize(("dtype", "kind"), [(torch.bfloat16, "bf16"), (torch.float16, "f16")])
def test_a_conversion_without_a_small_update_rounds_to_nearest(entrenar, tiny, dtype, kind):
    flags = ["--dtype", "fp16" if kind == "f16" else kind, "-o", "converted"]
    assert "no effect" in entrenar.refusal("merge", tiny, *flags, "--seed", 1)["message"]
    entrenar.json("merge", tiny, *flags)
    expected = {name: x.to(dtype) for name, x in tensors(tiny).items()}
    assert torch.equal(flat(tensors("converted")), flat(expected))
    entrenar.json("quantize", tiny, "--type", kind, "-o", "model.gguf")
    assert torch.equal(tensors("model.gguf")["output.weight"], expected["lm_head.weight"].float())


@pytest.mark.parametrize(("family_name", "kind"), [("mistral", "q8_0"), ("gpt2", "bf16")])
def test_a_gguf_file_is_rounded_as_the_merged_model_is(entrenar, family_name, kind):
    """Of these two, GGUF reorders some rows of the first, and transposes the second's layers."""
    base = families.save(Path("model").resolve(), family_name, torch.bfloat16, intermediate_size=64)
    models.save_adapter(Path("tuned"), base, spread=1e-3)
    entrenar.json("merge", "tuned", "-o", "merged")
    for name in ("tuned", "merged", "model"):
        entrenar.json("quantize", name, "--type", kind, "-o", f"{name}.gguf")
    tuned, merged, model = (flat(tensors(f"{x}.gguf")) for x in ("tuned", "merged", "model"))
    assert torch.equal(tuned, merged)
    assert not torch.equal(tuned, model)


def test_a_full_fine_tune_is_quantized_from_its_bases_type(entrenar):
    """From float32, its update would decide every tie between two levels, and be magnified."""
    entrenar.json("merge", "exact", "--dtype", "bf16", "-o", "merged")
    for name in ("exact", "merged"):
        entrenar.json("quantize", name, "--type", "q5_0", "-o", f"{name}.gguf")
    assert torch.equal(flat(tensors("exact.gguf")), flat(tensors("merged.gguf")))


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_a_gguf_lora_keeps_factors_that_are_below_fp16s_range(entrenar, kind):
    models.save_adapter(
        Path("faint"), "base", spread=2e-8, r=32, lora_alpha=32, target_modules=["up_proj"]
    )
    entrenar.json("quantize", "faint", "--adapter-only", "--type", kind, "-o", "lora.gguf")
    stored, exact = tensors("lora.gguf"), load_file("faint/adapter_model.safetensors")
    ours = np.matmul(*(stored[f"blk.0.ffn_up.weight.lora_{x}"].double().numpy() for x in "ba"))
    layer = "base_model.model.model.layers.0.mlp.up_proj"
    theirs = np.matmul(*(exact[f"{layer}.lora_{x}.weight"].double().numpy() for x in "BA"))
    assert np.vdot(ours, theirs) / np.vdot(theirs, theirs) == pytest.approx(1, abs=0.05)


def test_nf4_keeps_the_update_of_the_layers_that_stay_in_16_bits(entrenar):
    models.save_adapter(Path("head"), "base", spread=1e-3, target_modules=["lm_head"])
    entrenar.json("merge", "head", "-o", "merged")
    entrenar.json("quantize", "head", "--type", "nf4", "-o", "nf4")
    assert torch.equal(*(tensors(x)["lm_head.weight"] for x in ("nf4", "merged")))
