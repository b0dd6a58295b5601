"""Converting a DecoderConfig to GGUF metadata, and back as llama.cpp would read it."""

from collections.abc import Mapping
from dataclasses import astuple, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from engine.errors import InputError
from engine.formats.weights import InMemory, Weights
from engine.graph.dtypes import HostArray
from engine.models.config import DecoderConfig, HFConfig, LayerConfig, RopeConfig
from engine.models.families import parse_config
from engine.models.rotary import ORIGINAL_CONTEXT, default_inv_freq

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}  # where the family has another name
# Each GGUF key, with its DecoderConfig field and its names in config.json.
SIZES = {
    "vocab_size": ("vocab_size", "vocab_size"),
    "block_count": ("num_layers", "num_hidden_layers", "n_layer"),
    "context_length": ("max_position_embeddings", "max_position_embeddings", "n_positions"),
    "embedding_length": ("hidden_size", "hidden_size", "n_embd"),
    "feed_forward_length": ("intermediate_size", "intermediate_size", "n_inner"),
    "attention.head_count": ("num_heads", "num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_kv_heads", "num_key_value_heads"),
    "attention.key_length": ("head_dim", "head_dim"),
    "attention.value_length": ("head_dim", "head_dim"),
    "attention.layer_norm_rms_epsilon": ("norm_eps", "rms_norm_eps"),
    "attention.layer_norm_epsilon": ("norm_eps", "layer_norm_epsilon"),
    "attn_logit_softcapping": ("attention_softcap", "attn_logit_softcapping"),
    "final_logit_softcapping": ("logit_softcap", "final_logit_softcapping"),
}
FREQ_FACTORS = "rope_freqs.weight"
SHORT, LONG = "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (FREQ_FACTORS, SHORT, LONG)
WINDOW, ORIGINAL_KEY = "attention.sliding_window", "rope.scaling.original_context_length"
# Gemma's 27B models scale their scores by hidden_size / heads; llama.cpp knows them by depth.
GEMMA_27B = {"gemma2": 46, "gemma3": 62}
NOT_COMPARED = ("family", "pad_token_id", "layers", "names", "nf4_group", "saved_in_nf4")


def architecture(config: DecoderConfig) -> str:
    return ARCHITECTURES.get(config.family, config.family)


def describe(config: DecoderConfig) -> tuple[dict[str, Any], dict[str, HostArray]]:
    """Return a config's GGUF metadata, and the RoPE factors that GGUF stores as tensors."""
    name, (rope, tensors) = architecture(config), _rope_metadata(config)
    keys = {key: getattr(config, field) for key, (field, *_) in SIZES.items()} | rope
    del keys[f"attention.layer_norm_{'rms_' * (config.norm == 'layer')}epsilon"]
    keys = {key: value for key, value in keys.items() if value}
    if name in GEMMA_27B:
        widest = max(layer.window or 0 for layer in config.layers)
        keys[WINDOW] = widest or config.max_position_embeddings
    metadata = {f"{name}.{key}": value for key, value in keys.items()}
    return {"general.architecture": name, **metadata}, tensors


def _rope_metadata(config: DecoderConfig) -> tuple[dict[str, Any], dict[str, HostArray]]:
    full_first = sorted(config.layers, key=lambda layer: layer.window is not None)
    if not (ropes := [layer.rotary for layer in full_first if layer.rotary]):
        return {}, {}
    rope, dim = ropes[0], 2 * len(ropes[0].frequencies)
    keys: dict[str, Any] = {"rope.freq_base": rope.theta, "rope.dimension_count": dim}
    keys |= {"rope.freq_base_swa": ropes[-1].theta} if config.family == "gemma3_text" else {}
    base, scaled = default_inv_freq(rope.theta, dim), {}
    if rope.kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": rope.factor}
        keys[ORIGINAL_KEY] = rope.original_context
    elif rope.kind == "longrope" and architecture(config) in ("llama", "phi3"):
        keys[ORIGINAL_KEY] = rope.original_context
        keys["rope.scaling.attn_factor"] = rope.attention_factor
        scaled = {SHORT: rope.frequencies, LONG: rope.long_frequencies}
    elif rope.kind == "llama3" and architecture(config) == "llama":
        scaled = {FREQ_FACTORS: rope.frequencies}
    return keys, {name: (base / x).astype(np.float32) for name, x in scaled.items()}


def config_from_gguf(metadata: Mapping[str, Any], tensors: Weights, path: Path) -> DecoderConfig:
    name, shapes = str(metadata.get("general.architecture")), tensors.shapes
    keys = HFConfig({key.removeprefix(f"{name}."): x for key, x in metadata.items()}, path)
    values = {x: keys.get(key) for key, (_, *names) in SIZES.items() for x in names}
    values |= {
        "model_type": "gemma3_text" if name == "gemma3" else name,
        "vocab_size": shapes.get("token_embd.weight", [values["vocab_size"]])[0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": name == "llama" and "blk.0.attn_output.bias" in shapes,
        "mlp_bias": name == "llama" and "blk.0.ffn_down.bias" in shapes,
    }
    hidden_size, heads = keys.get_int("embedding_length"), keys.get_int("attention.head_count")
    head_dim = keys.get_int("attention.key_length", hidden_size // heads)
    if name in GEMMA_27B:
        is_27b = keys.get("block_count") == GEMMA_27B[name]
        values["query_pre_attn_scalar"] = hidden_size // heads if is_27b else head_dim
        values["sliding_window"] = keys.get(WINDOW)
        values["rope_local_base_freq"] = keys.get("rope.freq_base_swa")
    rope_dim = keys.get_int("rope.dimension_count", head_dim)
    values["partial_rotary_factor"] = 1.0 if rope_dim == head_dim else (rope_dim + 0.5) / head_dim
    values |= {"rope_theta": keys.get("rope.freq_base"), ORIGINAL_CONTEXT: keys.get(ORIGINAL_KEY)}
    if (scaling := keys.get("rope.scaling.type", "none")) != "none":
        values["rope_scaling"] = {"rope_type": scaling, "factor": keys.get("rope.scaling.factor")}
    if {SHORT, LONG} <= shapes.keys():
        values["rope_scaling"] = {
            "rope_type": "longrope",
            "attention_factor": keys.get("rope.scaling.attn_factor", 1),
            "short_factor": tensors.read(SHORT).tolist(),
            "long_factor": tensors.read(LONG).tolist(),
        }
    config = parse_config(HFConfig(values, path))
    if FREQ_FACTORS not in shapes or (rope := config.layers[0].rotary) is None:
        return config
    if shapes[FREQ_FACTORS] != (len(rope.frequencies),):
        raise keys.error(f"{FREQ_FACTORS} must have {len(rope.frequencies)} values")
    inv_freq = tuple(np.divide(rope.frequencies, tensors.read(FREQ_FACTORS)).tolist())
    layer = LayerConfig(replace(rope, frequencies=inv_freq))
    return replace(config, layers=(layer,) * config.num_layers)


def expressible(config: DecoderConfig, path: Path) -> DecoderConfig:
    """Return the config, with its context capped where llama.cpp's windows would differ.

    Raise an InputError if llama.cpp would compute something else at any length.
    """
    if config.labels:
        raise InputError("GGUF cannot hold a classifier or a regressor; use nf4, or merge it", path)
    metadata, tensors = describe(config)
    present = {
        "output.weight": not config.tie_embeddings,
        "blk.0.attn_output.bias": config.output_bias,
        "blk.0.ffn_down.bias": config.mlp_bias,
    }
    tensors |= {name: np.zeros(1) for name, exists in present.items() if exists}
    parsed = config_from_gguf(metadata, InMemory(tensors), path)
    names = [field.name for field in fields(config) if field.name not in NOT_COMPARED]
    lost = [x.replace("_", " ") for x in names if getattr(config, x) != getattr(parsed, x)]
    lost += ["head of its own"] * (config.family == "gemma2" and not config.tie_embeddings)
    pairs = list(zip(config.layers, parsed.layers, strict=True))
    lost += ["RoPE settings" for a, b in pairs if not _same_rope(a.rotary, b.rotary)]
    if lost:
        raise InputError(f"GGUF's {architecture(config)} cannot hold this model's {lost[0]}", path)
    context = config.max_position_embeddings
    windows = [(a.window or context, b.window or context) for a, b in pairs]
    limits = [min(a, b) for a, b in windows if a != b]
    return replace(config, max_position_embeddings=min([context, *limits]))


def _same_rope(a: RopeConfig | None, b: RopeConfig | None) -> bool:
    if a is None or b is None:
        return a is b
    ours, theirs = (np.hstack(astuple(x)[:4]) for x in (a, b))
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-6, atol=0)
