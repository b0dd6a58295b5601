"""Reading the config.json keys that most families share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from engine.errors import InputError
from engine.models.config import (
    FULL,
    MAX_LAYERS,
    SLIDING,
    AttentionConfig,
    DropoutConfig,
    FeedForwardConfig,
    LayerConfig,
    MLPConfig,
    ModelConfig,
    MoEConfig,
)
from engine.models.hf_config import HFConfig
from engine.models.rotary import read_rope, rope_section

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
ENCODER_ACTIVATIONS = ACTIVATIONS | {"gelu": "gelu_exact"}
LEGACY_LAYER_TYPES = {"attention": FULL, "mamba": "linear_attention"}


def lacking(config: HFConfig, feature: str) -> InputError:
    """Return the error for a model that needs something which no family here has."""
    problem = f"the architecture '{config.get('model_type')}' is not supported"
    return config.error(f"{problem}: this model needs {feature}, which entrenar lacks")


def read_attention(config: HFConfig, partial_rope: bool = False) -> AttentionConfig:
    heads = config.get_int("num_attention_heads")
    kv_heads = config.get_int("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error("num_attention_heads must be a multiple of num_key_value_heads")
    head_dim = config.get_int("head_dim", config.get_int("hidden_size") // heads, limit=1 << 16)
    rope = rope_section(config)
    is_proportional = rope.get("rope_type") == "proportional"
    share = rope.get_float("partial_rotary_factor", 1)
    if not (partial_rope or is_proportional) or share > 1:
        rope.require(partial_rotary_factor=1.0)
    rope_dim = head_dim if is_proportional else int(head_dim * share)
    return AttentionConfig(heads, kv_heads, head_dim, read_rope(config, rope, rope_dim))


def read_common(config: HFConfig, partial_rope: bool = False) -> ModelConfig:
    """Read a model whose layers are all Llama's."""
    config.require(use_bidirectional_attention=False, is_causal=True)
    config = config.with_defaults(hidden_act="silu", rms_norm_eps=1e-6)
    hidden_size, attention = config.get_int("hidden_size"), read_attention(config, partial_rope)
    vocab_size, pad_id = config.get_int("vocab_size"), config.get("pad_token_id")
    activation = config.get_choice("hidden_act", ACTIVATIONS)
    layer = LayerConfig(attention, MLPConfig(config.get_int("intermediate_size"), activation))
    return ModelConfig(
        family=config.get("model_type"),
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        max_position_embeddings=config.get_int("max_position_embeddings"),
        norm_eps=config.get_float("rms_norm_eps"),
        tie_embeddings=config.get_bool("tie_word_embeddings"),
        layers=(layer,) * config.get_int("num_hidden_layers", limit=MAX_LAYERS),
        pad_token_id=pad_id % vocab_size if type(pad_id) is int and pad_id < vocab_size else None,
        dropout=DropoutConfig(attention=config.get_probability("attention_dropout")),
    )


def read_moe(
    config: HFConfig,
    expert: FeedForwardConfig,
    default_top_k: int | None,
    width_key: str | None = "moe_intermediate_size",
    top_k_key: str = "num_experts_per_tok",
) -> MoEConfig:
    """Read a mixture of experts. They are as wide as `expert`, unless they have a `width_key`."""
    count_key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    count, width = config.get_int(count_key), expert.intermediate_size
    top_k = config.get_int(top_k_key, default_top_k, limit=count)
    width = config.get_int(width_key, width) if width_key else width
    return MoEConfig(count, top_k, width, expert.activation)


def router_aux_loss_coef(config: HFConfig) -> float:
    key = "router_aux_loss_coef"
    return config.get_float(key, 0.001) if config.get(key) != 0 else 0.0


def attention_biases(config: HFConfig) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias"), config.get_bool("attention_bias"))


def conv_kernel_size(config: HFConfig, key: str, default: int) -> int:
    if (size := config.get_int(key, default, limit=64)) < 2:
        raise config.error(f"{key} must be at least 2")
    return size


def layer_types(config: HFConfig, known: Collection[str], rule: Callable[[int], str]) -> list[str]:
    """Return each layer's type, by layer_types or else by the family's `rule`."""
    count = config.get_int("num_hidden_layers", limit=MAX_LAYERS)
    if config.get("layer_types") is None:
        return list(map(rule, range(count)))
    names = {x: x for x in known} | {old: x for old, x in LEGACY_LAYER_TYPES.items() if x in known}
    return [x.get_choice("layer_types", names) for x in config.get_list("layer_types", count)]


def sliding_layers(config: HFConfig, rule: Callable[[int], bool]) -> list[bool]:
    """Return which layers use a sliding window, by layer_types or else by the family's `rule`."""
    types = layer_types(config, (SLIDING, FULL), lambda layer: SLIDING if rule(layer) else FULL)
    return [x == SLIDING for x in types]


def with_windows(model: ModelConfig, config: HFConfig, sliding: list[bool]) -> ModelConfig:
    if config.get("sliding_window") is None:
        return model
    window, pairs = config.get_int("sliding_window"), zip(model.attentions, sliding, strict=True)
    return model.with_mixers(replace(x, window=window) if slides else x for x, slides in pairs)


def by_layer_type(
    config: HFConfig, defaults: Mapping[str, Any] | None = None
) -> dict[str, HFConfig]:
    """Return a config for sliding and one for full layers, each with only its own RoPE.

    In the layout of transformers 4, rope_scaling is for the full layers.
    """
    by_type, configs = config.section("rope_parameters"), {}
    for kind in (SLIDING, FULL):
        rope = by_type.section(kind).values or (defaults or {}).get(kind, {})
        scaling = config.section("rope_scaling").values if kind == FULL else {}
        configs[kind] = config.with_values(rope_parameters={**rope, **scaling}, rope_scaling=None)
    return configs
