"""Converting a ModelConfig to GGUF metadata, and back as llama.cpp would read it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import astuple, fields, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from engine.errors import InputError, placed
from engine.formats.sentence_transformers import SentenceConfig
from engine.formats.weights import InMemory, Weights
from engine.graph.dtypes import HostArray
from engine.models.config import AttentionConfig, ModelConfig, RopeConfig
from engine.models.families import parse_config
from engine.models.gguf import experts
from engine.models.gguf.architectures import ARCHITECTURES, POOLING_TYPES, Keys, architecture_name
from engine.models.gguf.tensors import GgufLayout
from engine.models.hf_config import HFConfig
from engine.models.loading import stored_shapes
from engine.models.rotary import ORIGINAL_CONTEXT, default_inv_freq

# Each GGUF key, with its ModelConfig field and its names in config.json.
SIZES = {
    "vocab_size": ("vocab_size", "vocab_size"),
    "block_count": ("num_layers", "num_hidden_layers", "n_layer"),
    "context_length": ("max_position_embeddings", "max_position_embeddings", "n_positions"),
    "embedding_length": ("hidden_size", "hidden_size", "n_embd"),
    "feed_forward_length": ("mlp.intermediate_size", "intermediate_size", "n_inner"),
    "attention.head_count": ("attention.num_heads", "num_attention_heads", "n_head"),
    "attention.head_count_kv": ("attention.num_kv_heads", "num_key_value_heads"),
    "attention.key_length": ("attention.head_dim", "head_dim"),
    "attention.value_length": ("attention.head_dim", "head_dim"),
    "attention.layer_norm_rms_epsilon": ("norm_eps", "rms_norm_eps"),
    "attention.layer_norm_epsilon": ("norm_eps", "layer_norm_epsilon"),
    "attn_logit_softcapping": ("attention.softcap", "attn_logit_softcapping"),
    "final_logit_softcapping": ("logit_softcap", "final_logit_softcapping"),
}
FREQ_FACTORS = "rope_freqs.weight"
SHORT, LONG = "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (FREQ_FACTORS, SHORT, LONG)
ORIGINAL_KEY = "rope.scaling.original_context_length"
UNROTATED = 1e15  # the factor that divides a frequency of proportional RoPE to nothing
NOT_COMPARED = {"family", "pad_token_id", "layers", "names", "window", "fused"}
NOT_COMPARED |= {"nf4_group", "saved_in_nf4", "saved_in_fp8", "dropout", "encoder", "sentence"}
NOT_COMPARED |= {"saved_in_mxfp4", "router_aux_loss_coef"}
SETTING_NAMES = {
    "normalize": "routing weights, which are not normalized",
    "rotary": "RoPE settings",
    "scale": "attention scale",
}


def describe(config: ModelConfig) -> tuple[Keys, dict[str, HostArray]]:
    """Return a config's GGUF metadata, and the RoPE factors that GGUF stores as tensors."""
    name = architecture_name(config)
    if not config.attentions:
        raise InputError(f"GGUF's {name} cannot hold a model without any attention layer")
    # The keys without a suffix are those of the layers that have no window.
    layers = sorted(config.layers, key=lambda x: getattr(x.mixer, "window", None) is not None)
    full_first = replace(config, layers=tuple(layers))
    rope, tensors = _rope_metadata(name, full_first.ropes[0]) if config.ropes else ({}, {})
    keys = {key: attrgetter(field)(full_first) for key, (field, *_) in SIZES.items()} | rope
    del keys[f"attention.layer_norm_{'rms_' * (config.norm == 'layer')}epsilon"]
    keys = {key: x for key, x in keys.items() if x} | experts.describe(config)
    keys |= ARCHITECTURES[name].describe(config)
    metadata = {f"{name}.{key}": value for key, value in keys.items()}
    return {"general.architecture": name, **metadata}, tensors


def _rope_metadata(name: str, rope: RopeConfig) -> tuple[Keys, dict[str, HostArray]]:
    dim = 2 * len(rope.frequencies)
    keys: Keys = {"rope.freq_base": rope.theta, "rope.dimension_count": dim}
    base, scaled = default_inv_freq(rope.theta, dim), {}
    if name == "gemma4" or (name == "llama" and rope.kind == "llama3"):
        scaled = {FREQ_FACTORS: np.maximum(rope.frequencies, base / UNROTATED)}
    elif rope.kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": rope.factor}
        keys[ORIGINAL_KEY] = rope.original_context
    elif rope.kind == "longrope" and name in ("llama", "phi3"):
        keys[ORIGINAL_KEY] = rope.original_context
        keys["rope.scaling.attn_factor"] = rope.attention_factor
        scaled = {SHORT: np.array(rope.frequencies), LONG: np.array(rope.long_frequencies)}
    return keys, {name: (base / x).astype(np.float32) for name, x in scaled.items()}


def config_from_gguf(metadata: Mapping[str, Any], tensors: Weights, path: Path) -> ModelConfig:
    name, shapes = str(metadata.get("general.architecture")), tensors.shapes
    keys = HFConfig({key.removeprefix(f"{name}."): x for key, x in metadata.items()}, path)
    if name not in ARCHITECTURES:
        expected = ", ".join(ARCHITECTURES)
        raise keys.error(f"the architecture '{name}' is not supported; expected {expected}")
    values = {x: keys.get(key) for key, (_, *names) in SIZES.items() for x in names}
    hidden_size, heads = keys.get_int("embedding_length"), keys.get_int("attention.head_count")
    head_dim = keys.get_int("attention.key_length", hidden_size // heads)
    rope_dim = keys.get_int("rope.dimension_count", head_dim)
    values |= {
        **experts.read(keys),
        "model_type": ARCHITECTURES[name].family,
        "vocab_size": shapes.get("token_embd.weight", [values["vocab_size"]])[0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "head_dim": head_dim,
        "partial_rotary_factor": 1.0 if rope_dim == head_dim else (rope_dim + 0.5) / head_dim,
        "rope_theta": keys.get("rope.freq_base"),
        ORIGINAL_CONTEXT: keys.get(ORIGINAL_KEY),
    }
    if (scaling := keys.get("rope.scaling.type", "none")) != "none":
        values["rope_scaling"] = {"rope_type": scaling, "factor": keys.get("rope.scaling.factor")}
    if {SHORT, LONG} <= shapes.keys():
        values["rope_scaling"] = {
            "rope_type": "longrope",
            "attention_factor": keys.get("rope.scaling.attn_factor", 1),
            "short_factor": tensors.read(SHORT).tolist(),
            "long_factor": tensors.read(LONG).tolist(),
        }
    config = parse_config(HFConfig(values | ARCHITECTURES[name].read(keys, shapes, values), path))
    if config.sentence:  # llama.cpp normalizes its vectors by default
        pooling = keys.get_choice("pooling_type", {x: k for k, x in POOLING_TYPES.items()})
        return replace(config, sentence=SentenceConfig(pooling, normalize=True))
    if name.startswith("granite") and not keys.get("rope.scaling.finetuned", True):
        return config.with_attention(rotary=None)
    return _divided(config, tensors.read(FREQ_FACTORS), keys) if FREQ_FACTORS in shapes else config


def _divided(config: ModelConfig, factors: HostArray, keys: HFConfig) -> ModelConfig:
    """Return the config with its full layers' RoPE frequencies divided by `factors`."""
    full = next((x.rotary for x in config.attentions if not x.window), None)
    if full is None:
        return config
    if factors.shape != (len(full.frequencies),):
        raise keys.error(f"{FREQ_FACTORS} must have {len(full.frequencies)} values")
    inv_freq = np.where(factors < UNROTATED / 2, np.divide(full.frequencies, factors), 0)
    rope = replace(full, frequencies=tuple(inv_freq.tolist()))
    return config.with_mixers(
        replace(x, rotary=rope) if isinstance(x, AttentionConfig) and not x.window else x
        for x, _ in config.layers
    )


def expressible(config: ModelConfig, path: Path) -> ModelConfig:
    """Return the config, with its context capped where llama.cpp's windows would differ.

    Raise an InputError if llama.cpp would compute something else at any length.
    """
    if config.labels:
        raise InputError("GGUF cannot hold a classifier or a regressor; use nf4, or merge it", path)
    if config.sentence and not config.encoder:
        raise InputError("of embedding models, only BERT's kind can be written as GGUF", path)
    with placed(path):
        metadata, tensors = describe(config)
    shapes = GgufLayout(config).shapes(stored_shapes(config))
    tensors |= {name: np.broadcast_to(0, shape) for name, shape in shapes.items()}
    parsed = config_from_gguf(metadata, InMemory(tensors), path)
    lost = list(_differences(config, parsed))
    lost += ["head of its own"] * (config.family == "gemma2" and not config.tie_embeddings)
    for ours, theirs in zip(config.layers, parsed.layers, strict=True):
        lost += [x for pair in zip(ours, theirs, strict=True) for x in _differences(*pair)]
    if lost:
        name = architecture_name(config)
        raise InputError(f"GGUF's {name} cannot hold this model's {lost[0]}", path)
    context, pairs = config.max_position_embeddings, (config.attentions, parsed.attentions)
    windows = [(a.window or context, b.window or context) for a, b in zip(*pairs, strict=True)]
    limits = [min(a, b) for a, b in windows if a != b]
    return replace(config, max_position_embeddings=min([context, *limits]))


def _differences(ours: Any, theirs: Any) -> Iterator[str]:
    """Yield the settings in which two configs, of a model or of a sublayer, differ."""
    if type(ours) is not type(theirs):
        yield "order of layers"
        return
    for name in (x.name for x in fields(ours) if x.name not in NOT_COMPARED):
        if not _is_same(getattr(ours, name), getattr(theirs, name)):
            yield SETTING_NAMES.get(name, name.replace("_", " "))


def _is_same(a: object, b: object) -> bool:
    if isinstance(a, RopeConfig) and isinstance(b, RopeConfig):
        ours, theirs = (np.hstack(astuple(x)[:4]) for x in (a, b))
        return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-6, atol=0)
    return math.isclose(a, b) if isinstance(a, float) and isinstance(b, float) else a == b
