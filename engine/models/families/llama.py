"""Llama 2 and 3, and the many models in their layout, such as SmolLM2."""

from dataclasses import replace

from engine.models.config import ConfigFile, DecoderConfig
from engine.models.families.common import read_common


def read(config: ConfigFile, architecture: str = "LlamaForCausalLM") -> DecoderConfig:
    config.require(rope_interleaved=False)
    return replace(
        read_common(config.with_defaults(max_position_embeddings=2048), architecture),
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
    )
