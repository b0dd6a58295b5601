"""A model's configuration as GGUF metadata, and the configuration that llama.cpp makes of that."""

from collections.abc import Mapping
from dataclasses import astuple, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from engine.errors import InputError
from engine.formats.weights import InMemory, Weights
from engine.graph.dtypes import HostArray
from engine.models.config import ConfigFile, DecoderConfig, Layer, Rotary
from engine.models.families import decoder_config
from engine.models.rotary import ORIGINAL, unscaled_frequencies

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}  # where the family has another name
# Each key, with its field of DecoderConfig and its names in config.json.
SIZES = {
    "vocab_size": ("vocabulary", "vocab_size"),
    "block_count": ("layers", "num_hidden_layers", "n_layer"),
    "context_length": ("context", "max_position_embeddings", "n_positions"),
    "embedding_length": ("width", "hidden_size", "n_embd"),
    "feed_forward_length": ("mlp_width", "intermediate_size", "n_inner"),
    "attention.head_count": ("heads", "num_attention_heads", "n_head"),
    "attention.head_count_kv": ("kv_heads", "num_key_value_heads"),
    "attention.key_length": ("head_size", "head_dim"),
    "attention.value_length": ("head_size", "head_dim"),
    "attention.layer_norm_rms_epsilon": ("norm_eps", "rms_norm_eps"),
    "attention.layer_norm_epsilon": ("norm_eps", "layer_norm_epsilon"),
    "attn_logit_softcapping": ("attention_cap", "attn_logit_softcapping"),
    "final_logit_softcapping": ("logit_cap", "final_logit_softcapping"),
}
DIVISORS, SHORT, LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (DIVISORS, SHORT, LONG)
WINDOW, ORIGINAL_KEY = "attention.sliding_window", "rope.scaling.original_context_length"
# Gemma's 27B models scale their scores by width / heads, and llama.cpp knows them by their depth.
GEMMA_27B = {"gemma2": 46, "gemma3": 62}
NOT_COMPUTED = ("family", "names", "padding_id", "blocks", "nf4_group", "saved_in_nf4")


class Described(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, HostArray]  # that stand for the rest


def architecture(config: DecoderConfig) -> str:
    return ARCHITECTURES.get(config.family, config.family)


def describe(config: DecoderConfig) -> Described:
    name, (rope, tensors) = architecture(config), _rope(config)
    keys = {key: getattr(config, field) for key, (field, *_) in SIZES.items()} | rope
    del keys[f"attention.layer_norm_{'rms_' * (config.norm == 'layer')}epsilon"]
    keys = {key: value for key, value in keys.items() if value}
    if name in GEMMA_27B:
        keys[WINDOW] = max(layer.window or 0 for layer in config.blocks) or config.context
    metadata = {f"{name}.{key}": value for key, value in keys.items()}
    return Described({"general.architecture": name, **metadata}, tensors)


def _rope(config: DecoderConfig) -> tuple[dict[str, Any], dict[str, HostArray]]:
    by_reach = sorted(config.blocks, key=lambda layer: layer.window is not None)
    if not (rotaries := [layer.rotary for layer in by_reach if layer.rotary]):
        return {}, {}
    rotary, size = rotaries[0], 2 * len(rotaries[0].frequencies)
    keys: dict[str, Any] = {"rope.freq_base": rotary.theta, "rope.dimension_count": size}
    keys |= {"rope.freq_base_swa": rotaries[-1].theta} if config.family == "gemma3_text" else {}
    plain, waves = unscaled_frequencies(rotary.theta, size), {}
    if rotary.kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rotary.kind, "rope.scaling.factor": rotary.factor}
        keys[ORIGINAL_KEY] = rotary.original_context
    elif rotary.kind == "longrope" and architecture(config) in ("llama", "phi3"):
        keys |= {ORIGINAL_KEY: rotary.original_context, "rope.scaling.attn_factor": rotary.gain}
        waves = {SHORT: rotary.frequencies, LONG: rotary.long_frequencies}
    elif rotary.kind == "llama3" and architecture(config) == "llama":
        waves = {DIVISORS: rotary.frequencies}
    return keys, {name: (plain / x).astype(np.float32) for name, x in waves.items()}


def config_from_gguf(metadata: Mapping[str, Any], tensors: Weights, path: Path) -> DecoderConfig:
    name, shapes = str(metadata.get("general.architecture")), tensors.shapes
    keys = ConfigFile({key.removeprefix(f"{name}."): x for key, x in metadata.items()}, path)
    values = {x: keys.get(key) for key, (_, *names) in SIZES.items() for x in names}
    values |= {
        "model_type": "gemma3_text" if name == "gemma3" else name,
        "vocab_size": shapes.get("token_embd.weight", [values["vocab_size"]])[0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": name == "llama" and "blk.0.attn_output.bias" in shapes,
        "mlp_bias": name == "llama" and "blk.0.ffn_down.bias" in shapes,
    }
    width, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_size = keys.count("attention.key_length", width // heads)
    if name in GEMMA_27B:
        is_27b = keys.get("block_count") == GEMMA_27B[name]
        values["query_pre_attn_scalar"] = width // heads if is_27b else head_size
        values["sliding_window"] = keys.get(WINDOW)
        values["rope_local_base_freq"] = keys.get("rope.freq_base_swa")
    size = keys.count("rope.dimension_count", head_size)
    values["partial_rotary_factor"] = 1.0 if size == head_size else (size + 0.5) / head_size
    values |= {"rope_theta": keys.get("rope.freq_base"), ORIGINAL: keys.get(ORIGINAL_KEY)}
    if (scaling := keys.get("rope.scaling.type", "none")) != "none":
        values["rope_scaling"] = {"rope_type": scaling, "factor": keys.get("rope.scaling.factor")}
    if {SHORT, LONG} <= shapes.keys():
        values["rope_scaling"] = {
            "rope_type": "longrope",
            "attention_factor": keys.get("rope.scaling.attn_factor", 1),
            "short_factor": tensors.read(SHORT).tolist(),
            "long_factor": tensors.read(LONG).tolist(),
        }
    config = decoder_config(ConfigFile(values, path))
    if DIVISORS not in shapes or (rotary := config.blocks[0].rotary) is None:
        return config
    if shapes[DIVISORS] != (len(rotary.frequencies),):
        raise keys.error(f"{DIVISORS} must have {len(rotary.frequencies)} values")
    frequencies = tuple(np.divide(rotary.frequencies, tensors.read(DIVISORS)).tolist())
    return replace(
        config, blocks=(Layer(replace(rotary, frequencies=frequencies)),) * config.layers
    )


def expressible(config: DecoderConfig, path: Path) -> DecoderConfig:
    """The model with its context capped where llama.cpp, for lack of its windows, would differ.

    One that llama.cpp would compute otherwise from the start is refused.
    """
    if config.labels:
        raise InputError("GGUF cannot hold a classifier or a regressor; use nf4, or merge it", path)
    metadata, tensors = describe(config)
    present = {
        "output.weight": not config.tied,
        "blk.0.attn_output.bias": config.output_bias,
        "blk.0.ffn_down.bias": config.mlp_bias,
    }
    tensors |= {name: np.zeros(1) for name, is_there in present.items() if is_there}
    read = config_from_gguf(metadata, InMemory(tensors), path)
    names = [field.name for field in fields(config) if field.name not in NOT_COMPUTED]
    lost = [x.replace("_", " ") for x in names if getattr(config, x) != getattr(read, x)]
    lost += ["head of its own"] * (config.family == "gemma2" and not config.tied)
    pairs = list(zip(config.blocks, read.blocks, strict=True))
    lost += ["RoPE settings" for a, b in pairs if not _alike(a.rotary, b.rotary)]
    if lost:
        raise InputError(f"GGUF's {architecture(config)} cannot hold this model's {lost[0]}", path)
    reach = [(a.window or config.context, b.window or config.context) for a, b in pairs]
    lengths = [min(x) for x in reach if x[0] != x[1]]
    return replace(config, context=min([config.context, *lengths]))


def _alike(a: Rotary | None, b: Rotary | None) -> bool:
    if a is None or b is None:
        return a is b
    ours, theirs = (np.hstack(astuple(x)[:4]) for x in (a, b))
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-6, atol=0)
