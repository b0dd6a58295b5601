"""Qwen2 and 2.5, which have biases on Q, K and V; and Qwen3, which has norms on Q and K."""

from dataclasses import replace

from engine.models.config import ConfigFile, DecoderConfig
from engine.models.families.common import read_common, sliding_layers, with_windows


def read_2(config: ConfigFile) -> DecoderConfig:
    return replace(_read(config, "Qwen2ForCausalLM"), qkv_bias=True)


def read_3(config: ConfigFile) -> DecoderConfig:
    model = _read(config.with_defaults(head_dim=128), "Qwen3ForCausalLM")
    bias = config.flag("attention_bias")
    return replace(model, qk_norm=True, qkv_bias=bias, output_bias=bias)


def _read(config: ConfigFile, architecture: str) -> DecoderConfig:
    config = config.with_defaults(
        num_key_value_heads=32, max_position_embeddings=32_768, sliding_window=4096
    )
    model = read_common(config, architecture)
    if not config.flag("use_sliding_window"):
        return model
    first = config.get("max_window_layers", 28) and config.count("max_window_layers", 28)
    return with_windows(model, config, sliding_layers(config, model.layers, lambda i: i >= first))
