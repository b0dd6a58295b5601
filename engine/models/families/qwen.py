"""Qwen2 and 2.5, which have biases on Q, K and V; and Qwen3, which has norms on Q and K."""

from dataclasses import replace

from engine.models.config import DecoderConfig, HFConfig
from engine.models.families.common import read_common, sliding_layers, with_windows


def read_v2(config: HFConfig) -> DecoderConfig:
    return replace(_read(config, "Qwen2ForCausalLM"), qkv_bias=True)


def read_v3(config: HFConfig) -> DecoderConfig:
    model = _read(config.with_defaults(head_dim=128), "Qwen3ForCausalLM")
    bias = config.get_bool("attention_bias")
    return replace(model, qk_norm=True, qkv_bias=bias, output_bias=bias)


def _read(config: HFConfig, architecture: str) -> DecoderConfig:
    config = config.with_defaults(
        num_key_value_heads=32, max_position_embeddings=32_768, sliding_window=4096
    )
    model = read_common(config, architecture)
    if not config.get_bool("use_sliding_window"):
        return model
    first = config.get("max_window_layers", 28) and config.get_int("max_window_layers", 28)
    sliding = sliding_layers(config, model.num_layers, lambda layer: layer >= first)
    return with_windows(model, config, sliding)
