"""Every family, against transformers, PEFT and llama.cpp."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer

from engine.data.batching.layout import Segment
from engine.formats.gguf.container import GgufFile
from engine.generation.kv_cache import DecodePlan, KVCache
from engine.graph import dtypes
from engine.models.runnable import open_runnable
from engine.runtime.devices import open_device
from tests.support import families, models, peers, tokenizers
from tests.support.cuda import on_cpu_and_cuda
from tests.support.parity import (
    SGD,
    adapter_weights,
    assert_agree,
    minus,
    our_logits,
    their_logits,
    worst,
)
from tests.support.programs import relative_error

pytestmark = pytest.mark.slow

PROMPT = "red cat runs near the blue dog and sleeps under a green bird eats near a red dog"
DISTILGPT2 = "distilbert/distilgpt2"
GEMMA4, QWEN_MOE = "gemma4, multimodal", "qwen3.5-moe, multimodal"
# Sizes at which each row is whole blocks of 64, as llama-quantize and bitsandbytes' kernel need.
WHOLE_BLOCKS = {
    "qwen3.5, multimodal": {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    GEMMA4: {"num_hidden_layers": 4, "head_dim": 16, "hidden_size_per_layer_input": 64},
    "lfm2": {"block_multiple_of": 64, "full_attn_idxs": [1, 4, 6, 8]},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 8},  # so that no choice can flip
    QWEN_MOE: {
        **{"linear_key_head_dim": 32, "linear_value_head_dim": 32, "num_experts": 2},
        **{"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
    },
}
IGNORED_BY_LLAMA_CPP = "per_layer_model_projection"  # in an adapter that is not merged
IDS = [0, *np.random.default_rng(0).integers(3, 320, 23).tolist()]


def last_logits(name, ids):
    backend = open_device("cpu")
    model = open_runnable(str(name)).load(backend, dtypes.float32)
    return KVCache(DecodePlan(model, backend, 1, len(ids))).next_logits([Segment(ids, 0, 0)])[0]


@pytest.mark.parametrize("name", families.FAMILIES)
def test_logits_in_both_layouts_of_the_config(tmp_path, name):
    model = families.save(tmp_path, name)
    expected = their_logits(models.load(model), IDS)
    assert relative_error(our_logits(model, IDS), expected) < 1e-5
    families.as_in_transformers_4(model)
    assert relative_error(their_logits(models.load(model), IDS), expected) < 1e-6
    assert relative_error(our_logits(model, IDS), expected) < 1e-5


@on_cpu_and_cuda
@pytest.mark.parametrize("name", families.FAMILIES)
def test_training_and_merging(compare, entrenar, tmp_path, name, device):
    model = families.save(tmp_path / "model", name)
    adapter, rows = families.save_adapter(tmp_path / "start", model), models.conversations(10)
    assert_agree(compare(model, adapter, *SGD[:2], rows, device=device, precision="fp32"), 1e-4)

    expected = their_logits(models.load_by_its_card("run/adapter"), IDS)
    assert relative_error(their_logits(models.load(model, adapter), IDS), expected) > 1e-3
    assert relative_error(our_logits("run", IDS, device), expected) < 1e-5
    entrenar.json("merge", "run", "-o", "merged")
    kind = models.auto_class(transformers.AutoConfig.from_pretrained("merged"))
    merged, report = kind.from_pretrained("merged", output_loading_info=True)
    assert not any(report.values())
    assert (
        load_file("merged/model.safetensors").keys()
        == load_file(model / "model.safetensors").keys()
    )
    assert relative_error(their_logits(merged, IDS), expected) < 1e-5


@pytest.mark.parametrize("name", ["gemma2", "phi4", "gpt2", "qwen3.5, multimodal", GEMMA4])
def test_training_on_every_device(compare, tmp_path, device, name):
    # On one row, the larger Gemma 4 in PyTorch's fp32 drifts 6e-4 from its own fp64.
    options = {
        "layer_types": [families.FULL] * 2,
        "num_kv_shared_layers": 1,
        "initializer_range": 0.08,
    }
    options = options if name == GEMMA4 else {}
    model = families.save(tmp_path / "model", name, num_hidden_layers=2, **options)
    rows = models.conversations(5) if name == GEMMA4 else models.conversations(1) * 5
    adapter = families.save_adapter(tmp_path / "start", model)
    assert_agree(compare(model, adapter, *SGD[:2], rows, device=device, precision="fp32"), 1e-4)


@pytest.mark.parametrize("name", ["gemma3", "gpt2"])
def test_training_in_bf16(compare, tmp_path, device, name):
    model = families.save(
        tmp_path / "model", name, torch.bfloat16, num_hidden_layers=2, initializer_range=0.08
    )
    adapter, rows = (
        families.save_adapter(tmp_path / "start", model, r=8),
        models.conversations(2) * 5,
    )
    errors = compare(model, adapter, *SGD[:2], rows, device=device, precision="bf16")
    assert errors["loss"] < 2e-2
    assert max(errors["gradient"], errors["change"]) < 5e-2


def test_longrope_goes_by_each_sequences_own_length(entrenar, tmp_path):
    model = families.save(tmp_path / "model", "phi4")
    peer, rows = models.load(model), [IDS[:8], IDS[:9], IDS[:3]]
    data = models.write_rows(Path("rows.jsonl"), [{"input_ids": ids} for ids in rows])
    losses = [peer(x, labels=x).loss.item() for x in (torch.tensor([ids]) for ids in rows)]
    expected = np.average(losses, weights=[len(ids) - 1 for ids in rows])
    assert entrenar.json("eval", model, "--data", data)["loss"] == pytest.approx(expected, rel=1e-5)

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = tokenizer("red cat").input_ids
    for _ in range(12):
        ids.append(int(peer(torch.tensor([ids])).logits[0, -1].argmax()))
    text = entrenar.json("generate", model, "red cat", "--raw", "--max-new-tokens", 12)["text"]
    assert "red cat" + text == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("name", families.RUN_BY_LLAMA_CPP)
def test_llama_cpp_runs_it_merged_and_with_the_adapter_alone(entrenar, tmp_path, name):
    model = families.save(tmp_path / "model", name, torch.float16)
    options = {"rank_pattern": {"c_fc": 2, "o_proj": 6}, "exclude_modules": [IGNORED_BY_LLAMA_CPP]}
    adapter = families.save_adapter(tmp_path / "adapter", model, **options)
    outcome = entrenar("quantize", model, "-o", "base.gguf", "--type", "f16")
    assert (outcome.status, "window" in outcome.err) == (0, False), outcome.err
    entrenar.json("quantize", adapter, "-o", "merged.gguf", "--type", "f16")
    entrenar.json("quantize", adapter, "-o", "lora.gguf", "--adapter-only")
    ids = (
        Tokenizer.from_file(str(model / "tokenizer.json"))
        .encode(PROMPT, add_special_tokens=False)
        .ids
    )
    plain, adapted = (their_logits(models.load(model, x), ids)[-1] for x in (None, adapter))
    assert relative_error(last_logits("base.gguf", ids), plain) < 1e-5
    assert relative_error(last_logits("lora.gguf", ids), adapted) < 3e-3
    for arguments, expected in [
        (["base.gguf", PROMPT], plain),
        (["merged.gguf", PROMPT], adapted),
        (["base.gguf", PROMPT, "--lora", "lora.gguf"], adapted),
    ]:
        their_ids, found = peers.last_logits(*arguments)
        assert their_ids == ids
        assert relative_error(found, expected) < 5e-3


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("qwen3, with biases and its own YaRN", "cannot hold this model's RoPE settings"),
        ("gemma2, scaled otherwise", "cannot hold this model's attention scale"),
        ("qwen3.5, with wider values", "cannot hold this model's value head dim"),
        ("lfm2, with biases", "cannot hold this model's bias"),
        ("lfm2-moe, scaled", "cannot hold this model's routing weights"),
        ("qwen3-moe, with dense layers", "cannot hold this model's order of layers"),
        ("lfm3", "GGUF has no architecture for lfm3"),
    ],
)
def test_what_gguf_cannot_hold(entrenar, tmp_path, name, cause):
    model = families.save(tmp_path / "model", name)
    assert cause in entrenar.refusal("quantize", model, "-o", "model.gguf")["message"]


def test_an_adapter_that_llama_cpp_would_apply_in_part_must_be_merged(entrenar, tmp_path):
    model = families.save(tmp_path / "model", GEMMA4)
    adapter = families.save_adapter(tmp_path / "adapter", model)
    error = entrenar.refusal("quantize", adapter, "-o", "lora.gguf", "--adapter-only")
    assert IGNORED_BY_LLAMA_CPP in error["message"]
    entrenar.json("quantize", adapter, "-o", "merged.gguf", "--type", "f16")
    ids, found = peers.last_logits("merged.gguf", PROMPT)
    assert relative_error(found, their_logits(models.load(model, adapter), ids)[-1]) < 5e-3


@pytest.mark.parametrize(
    ("name", "window"), [("mistral, with a window", 4), ("qwen2, with windows", 3)]
)
def test_ggufs_context_is_capped_at_a_window_that_it_lacks(entrenar, tmp_path, name, window):
    model = families.save(tmp_path / "model", name)
    data = models.write_rows(Path("rows.jsonl"), [{"input_ids": IDS}])
    entrenar.json("quantize", model, "-o", "model.gguf", "--type", "f16", "--eval", data)
    metadata = GgufFile(Path("model.gguf")).metadata
    assert metadata[f"{metadata['general.architecture']}.context_length"] == window
    expected = their_logits(models.load(model), IDS[:window])[-1]
    assert relative_error(last_logits("model.gguf", IDS[:window]), expected) < 3e-3


def tensor_types(path):
    return {name: tensor.kind for name, tensor in GgufFile(Path(path)).tensors.items()}


@pytest.mark.parametrize(
    "name", ["phi3", "gpt2", "gemma3", "qwen3.5, multimodal", "lfm2", GEMMA4, "mixtral", QWEN_MOE]
)
def test_k_quants_are_mixed_as_llama_quantize_does(entrenar, tmp_path, name):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "n_inner": 256, "num_hidden_layers": 9}
    sizes |= WHOLE_BLOCKS.get(name, {})
    model = families.save(tmp_path / "model", name, torch.bfloat16, initializer_range=0.03, **sizes)
    entrenar.json("quantize", model, "-o", "whole.gguf", "--type", "bf16")
    for kind in ("q4_k_m", "q4_k_s", "q5_k_m", "q4_0"):
        entrenar.json("quantize", model, "-o", f"{kind}.gguf", "--type", kind)
        peers.run("llama-quantize", "whole.gguf", "theirs.gguf", kind, 1)
        assert tensor_types(f"{kind}.gguf") == tensor_types("theirs.gguf")
    ids, found = peers.last_logits("q4_k_m.gguf", PROMPT)
    # llama.cpp also rounds activations, which matters much less than the weights' rounding.
    ours = last_logits("q4_k_m.gguf", ids)
    assert relative_error(found, ours) < 0.5 * relative_error(ours, last_logits(model, ids))


@pytest.mark.parametrize("name", ["gpt2", "phi3", "qwen3.5, multimodal", GEMMA4, "lfm2"])
def test_nf4_is_the_same_model_here_and_in_transformers(entrenar, tmp_path, name):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "n_inner": 64} | WHOLE_BLOCKS.get(name, {})
    model = families.save(tmp_path / "model", name, **sizes)
    entrenar.json("quantize", model, "-o", "nf4", "--type", "nf4")
    kind = models.auto_class(transformers.AutoConfig.from_pretrained("nf4"))
    peer = kind.from_pretrained("nf4", dtype=torch.float32, device_map="cpu")
    with torch.compiler.set_stance("force_eager"):
        assert relative_error(our_logits("nf4", IDS), their_logits(peer.train(False), IDS)) < 1e-4


def test_the_vision_tower_still_runs_in_an_nf4_model(entrenar, tmp_path):
    model = families.save(tmp_path / "model", "gemma3, multimodal")
    entrenar.json("quantize", model, "-o", "nf4", "--type", "nf4")
    image = torch.randn(1, 3, 8, 8)
    original, quantized = (
        transformers.AutoModelForCausalLM.from_pretrained(x, device_map="cpu").get_image_features(
            image
        )
        for x in (model, "nf4")
    )
    assert torch.equal(quantized.pooler_output, original.pooler_output)


@pytest.mark.parametrize("name", ["gemma2", "smollm3", "gpt2", "lfm2", "qwen3.5, multimodal"])
def test_stacked_layers_keep_their_windows_and_their_rope(entrenar, tmp_path, name):
    model = families.save(tmp_path / "model", name, num_hidden_layers=4)
    slices = [{"sources": [{"model": "model", "layer_range": x}]} for x in ([1, 4], [2, 4])]
    Path("m.yaml").write_text(json.dumps({"merge_method": "passthrough", "slices": slices}))
    entrenar.json("merge", "m.yaml", "-o", "stacked")
    before, after = (open_runnable(str(x)).config.layers for x in (model, "stacked"))
    assert after == before[1:] + before[2:]
    assert (
        relative_error(our_logits("stacked", IDS), their_logits(models.load("stacked"), IDS)) < 1e-5
    )


def test_distilgpt2(entrenar, recipe, tmp_path):
    adapter = families.save_adapter(tmp_path / "start", DISTILGPT2, spread=0.01)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)
    ids, gradients = torch.tensor([[*tokenizer(PROMPT).input_ids, tokenizer.eos_token_id]]), []
    for dtype in (torch.float32, torch.float64):
        peer = models.load(DISTILGPT2, adapter, is_trainable=True).to(dtype)
        loss = torch.nn.functional.cross_entropy(peer(ids).logits[0, :-1], ids[0, 1:])
        (1024 * loss).backward()
        gradients.append(models.adapter_tensors(peer, lambda x: x.grad))
    optimizer = {"name": "sgd", "lr": 1024, "clip": 0}
    job = recipe(
        [{"text": PROMPT}], model=DISTILGPT2, lora={"init_from": "start"}, optimizer=optimizer
    )
    assert entrenar.json("train", job)["loss"] == pytest.approx(loss.item(), abs=1e-4)
    change = minus(adapter_weights(adapter), adapter_weights("runs/job/adapter"))
    # Its logits are far from zero, so PyTorch's own fp32 is about 1e-4 from the exact gradient.
    assert worst(change, gradients[1]) < 2 * worst(*gradients) < 1e-3

    entrenar.json("quantize", DISTILGPT2, "-o", "f16.gguf", "--type", "f16")
    assert peers.token_ids("f16.gguf", tokenizers.TEXT) == tokenizer(tokenizers.TEXT).input_ids
    ids, found = peers.last_logits("f16.gguf", PROMPT)
    expected = their_logits(models.load(DISTILGPT2), ids)[-1]
    assert relative_error(last_logits(DISTILGPT2, ids), expected) < 1e-5
    assert relative_error(found, expected) < 2e-3
    result = entrenar.json("quantize", DISTILGPT2, "-o", "ours.gguf")
    peers.run("llama-quantize", "f16.gguf", "theirs.gguf", "q4_k_m", 1)
    assert tensor_types("ours.gguf") == tensor_types("theirs.gguf")
    assert set(result["tensor_types"]) >= {"Q4_K", "Q6_K"}
    assert (
        relative_error(peers.last_logits("ours.gguf", PROMPT)[1], last_logits("ours.gguf", ids))
        < 0.04
    )
