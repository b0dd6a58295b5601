"""llama.cpp's architectures, and the metadata that each has beyond Llama's.

Each has a function from a config to its own keys, and one from those keys to a config.json's.
"""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from engine.errors import InputError
from engine.models.config import (
    FULL,
    MAX_LAYERS,
    SLIDING,
    AttentionConfig,
    DeltaNetConfig,
    ModelConfig,
    ShortConvConfig,
)
from engine.models.families import mistral
from engine.models.hf_config import HFConfig

Keys: TypeAlias = dict[str, Any]
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]  # of a file's tensors

WINDOW, KV_HEADS = "attention.sliding_window", "attention.head_count_kv"
SLIDING_THETA, WIDTH = "rope.freq_base_swa", "feed_forward_length"
# Gemma's 27B models scale their scores by hidden_size / heads; llama.cpp knows them by depth.
GEMMA_27B = {"gemma2": 46, "gemma3_text": 62}
GRANITE_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}

POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
POST_NORM = {"post_attention_layernorm": "post_attention_norm"}
LFM2_MODULES = {"norm": "token_embd_norm"}
BERT_MODULES = {
    **{"embed_token_types": "token_types", "embed_norm": "token_embd_norm"},
    **{"attn_norm": "attn_output_norm", "mlp_norm": "layer_output_norm"},
}


class Architecture(NamedTuple):
    """One of llama.cpp's architectures, and the family that it is read as."""

    family: str
    describe: Callable[[ModelConfig], Keys] = lambda config: {}
    # It is given the file's keys and tensors, and the config.json's values so far.
    read: Callable[[HFConfig, Shapes, Keys], Keys] = lambda keys, shapes, values: {}
    permutes_qk: bool = False  # its RoPE pairs adjacent values, and not a head's halves
    modules: Mapping[str, str] = MappingProxyType({})  # whose GGUF names are not the usual ones


def _by_layer(keys: HFConfig, key: str) -> list[Any]:
    """Return a key's value for each layer. It may have one for all."""
    count = keys.get_int("block_count", limit=MAX_LAYERS)
    if not isinstance(keys.get(key), list):
        return [keys.get(key)] * count
    return [x.get(key) for x in keys.get_list(key, count)]


def _read_biases(keys: HFConfig, shapes: Shapes, values: Keys) -> Keys:
    biases = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_down.bias"}
    return {key: name in shapes for key, name in biases.items()}


def _read_llama(keys: HFConfig, shapes: Shapes, values: Keys) -> Keys:
    family = {"model_type": "mixtral"} if values.get("num_experts") else {}
    return _read_biases(keys, shapes, values) | family


def _describe_window(config: ModelConfig) -> Keys:
    widest = max(layer.window or 0 for layer in config.attentions)
    return {WINDOW: widest or config.max_position_embeddings}


def _read_window(keys: HFConfig, shapes: Shapes, values: Keys) -> Keys:
    return {"sliding_window": keys.get(WINDOW)}


def _read_gpt_oss(keys: HFConfig, shapes: Shapes, values: Keys) -> Keys:
    """GGUF has no key for YaRN's `truncate`, which llama.cpp always does and gpt-oss does not."""
    rope = {**values.get("rope_scaling", {"rope_type": "default"}), "truncate": False}
    return _read_window(keys, shapes, values) | {"rope_scaling": rope}


def _describe_gemma3(config: ModelConfig) -> Keys:
    sliding = max(config.attentions, key=lambda layer: layer.window or 0)
    return _describe_window(config) | {SLIDING_THETA: sliding.rotary and sliding.rotary.theta}


def _read_gemma(keys: HFConfig, shapes: Shapes, values: Keys) -> Keys:
    is_27b = keys.get("block_count") == GEMMA_27B[values["model_type"]]
    by_heads = keys.get_int("embedding_length") // keys.get_int("attention.head_count")
    return {
        "query_pre_attn_scalar": by_heads if is_27b else values["head_dim"],
        "sliding_window": keys.get(WINDOW),
        "rope_local_base_freq": keys.get(SLIDING_THETA),
    }


def _describe_gemma4(config: ModelConfig) -> Keys:
    layers = config.attentions
    sliding = max(layers, key=lambda layer: layer.window or 0)
    own = [layer for layer in layers if not layer.shares_kv]
    if own != layers and [x.layer_type for x in own[-2:]] != [SLIDING, FULL]:
        problem = "shares the keys of a sliding layer and of the full one after it"
        raise InputError(f"GGUF's gemma4 only {problem}, and this model shares others")
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    table = config.per_layer_embeddings
    return {
        **_describe_gemma3(config),
        **{f"{key}_swa": sliding.head_dim for key in sizes},
        KV_HEADS: [layer.num_kv_heads for layer in layers],
        WIDTH: [
            (getattr(x, "parallel_mlp", None) or x).intermediate_size for _, x in config.layers
        ],
        "attention.sliding_window_pattern": [bool(layer.window) for layer in layers],
        "attention.shared_kv_layers": len(layers) - len(own),
        "embedding_length_per_layer_input": table.hidden_size if table else 0,
    }


def _read_gemma4(keys: HFConfig, shapes: Shapes, values: Keys) -> Keys:
    sliding, widths = _by_layer(keys, "attention.sliding_window_pattern"), _by_layer(keys, WIDTH)
    sizes = {True: keys.get("attention.key_length_swa"), False: values["head_dim"]}
    layers = enumerate(zip(map(bool, sliding), _by_layer(keys, KV_HEADS), strict=True))
    per_layer = {str(i): {"head_dim": sizes[x], "num_key_value_heads": n} for i, (x, n) in layers}
    full = {"rope_type": "proportional", "rope_theta": values["rope_theta"]}
    first_full = next((number for number, slides in enumerate(sliding) if not slides), 0)
    return {
        **per_layer["0"],
        "per_layer_config": per_layer,
        "layer_types": [SLIDING if slides else FULL for slides in sliding],
        "sliding_window": keys.get(WINDOW),
        "rope_parameters": {SLIDING: {"rope_theta": keys.get(SLIDING_THETA)}, FULL: full},
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers"),
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in shapes,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": values["vocab_size"],
    }


def _describe_qwen35(config: ModelConfig) -> Keys:
    mixers = [mixer for mixer, _ in config.layers]
    unused = DeltaNetConfig(1, 1, 2, 2, 2)  # llama.cpp asks for its keys in any case
    linear = next((x for x in mixers if isinstance(x, DeltaNetConfig)), unused)
    pairs = len(config.ropes[0].frequencies)
    return {
        # M-RoPE's three axes take the pairs in turn. Any that were left over would not rotate.
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        "full_attention_interval": 1 + mixers.index(config.attention),
        "ssm.conv_kernel": linear.kernel_size,
        "ssm.state_size": linear.key_head_dim,
        "ssm.group_count": linear.num_key_heads,
        "ssm.time_step_rank": linear.num_value_heads,
        "ssm.inner_size": linear.num_value_heads * linear.value_head_dim,
    }


def _read_qwen35(keys: HFConfig, shapes: Shapes, values: Keys) -> Keys:
    return {
        "full_attention_interval": keys.get("full_attention_interval"),
        "linear_conv_kernel_dim": keys.get("ssm.conv_kernel"),
        "linear_num_key_heads": keys.get("ssm.group_count"),
        "linear_num_value_heads": keys.get("ssm.time_step_rank"),
        **{f"linear_{x}_head_dim": keys.get("ssm.state_size") for x in ("key", "value")},
    }


def _describe_lfm2(config: ModelConfig) -> Keys:
    mixers = [mixer for mixer, _ in config.layers]
    conv = next((x for x in mixers if isinstance(x, ShortConvConfig)), ShortConvConfig(3))
    kv_heads = [x.num_kv_heads if isinstance(x, AttentionConfig) else 0 for x in mixers]
    return {KV_HEADS: kv_heads, "shortconv.l_cache": conv.kernel_size}


def _read_lfm2(keys: HFConfig, shapes: Shapes, values: Keys) -> Keys:
    kv_heads = _by_layer(keys, KV_HEADS)
    return {
        "layer_types": [FULL if heads else ShortConvConfig.layer_type for heads in kv_heads],
        "num_key_value_heads": next(filter(None, kv_heads), None),
        "conv_L_cache": keys.get("shortconv.l_cache"),
        "norm_eps": values["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def _describe_mistral3(config: ModelConfig) -> Keys:
    (rope,), keys = config.ropes, dict[str, Any]()
    if scaling := config.attention.query_scaling:
        keys["attention.temperature_scale"], keys["rope.scaling.original_context_length"] = scaling
    if rope.kind == "yarn" and (growth := 0.1 * math.log(rope.factor)) > 0:
        mscale_all_dim = ((1 + growth) / rope.attention_factor - 1) / growth
        keys["rope.scaling.yarn_log_multiplier"] = round(mscale_all_dim, 9)
    return keys


def _read_mistral3(keys: HFConfig, shapes: Shapes, values: Keys) -> Keys:
    rope = {
        **values.get("rope_scaling", {"rope_type": "default"}),
        **{"mscale": 1, "mscale_all_dim": keys.get("rope.scaling.yarn_log_multiplier")},
        "original_max_position_embeddings": values["original_max_position_embeddings"],
        mistral.BETA: keys.get("attention.temperature_scale"),
    }
    return {"rope_scaling": rope}


def _describe_granite(config: ModelConfig) -> Keys:
    scales = config.attention.scale, config.embedding_scale, config.residual_multiplier
    keys = dict(zip(GRANITE_KEYS, (*scales, 1 / config.logit_scale), strict=True))
    return keys | {"rope.scaling.finetuned": bool(config.ropes)}  # its switch for RoPE


def _read_granite(keys: HFConfig, shapes: Shapes, values: Keys) -> Keys:
    own = {name: keys.get(key) for key, name in GRANITE_KEYS.items()}
    return own | _read_biases(keys, shapes, values)


def _describe_bert(config: ModelConfig) -> Keys:
    if config.pooling not in POOLING_TYPES:
        raise InputError(f"GGUF cannot hold this model's pooling, by {config.pooling}")
    if config.sentence and config.sentence.dense:
        raise InputError("GGUF's bert cannot hold this model's Dense modules")
    return {"attention.causal": False, "pooling_type": POOLING_TYPES[config.pooling]}


def _read_bert(keys: HFConfig, shapes: Shapes, values: Keys) -> Keys:
    types = shapes.get("token_types.weight", [0])[0]
    return {"layer_norm_eps": values["layer_norm_epsilon"], "type_vocab_size": types}


ARCHITECTURES = {
    "llama": Architecture("llama", read=_read_llama, permutes_qk=True),
    "mistral3": Architecture("ministral3", _describe_mistral3, _read_mistral3, permutes_qk=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe"),
    "qwen35": Architecture("qwen3_5_text", _describe_qwen35, _read_qwen35, modules=POST_NORM),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text", _describe_qwen35, _read_qwen35, modules=POST_NORM
    ),
    "gpt-oss": Architecture("gpt_oss", _describe_window, _read_gpt_oss, modules=POST_NORM),
    "gemma2": Architecture("gemma2", _describe_window, _read_gemma),
    "gemma3": Architecture("gemma3_text", _describe_gemma3, _read_gemma),
    "gemma4": Architecture("gemma4_text", _describe_gemma4, _read_gemma4),
    "lfm2": Architecture("lfm2", _describe_lfm2, _read_lfm2, modules=LFM2_MODULES),
    "lfm2moe": Architecture("lfm2_moe", _describe_lfm2, _read_lfm2, modules=LFM2_MODULES),
    "olmo2": Architecture("olmo3", _describe_window, _read_window),
    "granite": Architecture("granite", _describe_granite, _read_granite, permutes_qk=True),
    "granitemoe": Architecture("granitemoe", _describe_granite, _read_granite, permutes_qk=True),
    "phi3": Architecture("phi3"),
    "smollm3": Architecture("smollm3", permutes_qk=True),
    "gpt2": Architecture("gpt2"),
    "bert": Architecture("bert", _describe_bert, _read_bert, modules=BERT_MODULES),
}
# By family. These others are read back as another.
NAMES = {x.family: name for name, x in ARCHITECTURES.items()}
NAMES |= {"mistral": "llama", "gemma4_unified_text": "gemma4", "granitemoehybrid": "granite"}
NAMES |= {"distilbert": "bert", "mixtral": "llama"}


def architecture_name(config: ModelConfig) -> str:
    if config.family not in NAMES:
        raise InputError(f"GGUF has no architecture for {config.family}; use nf4, or merge it")
    return NAMES[config.family]
