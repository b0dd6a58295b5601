"""Llama 2 and 3, and the many models in their layout, such as SmolLM2."""

from dataclasses import replace

from engine.models.config import DecoderConfig, HFConfig
from engine.models.families.common import read_common


def read(config: HFConfig, architecture: str = "LlamaForCausalLM") -> DecoderConfig:
    config.require(rope_interleaved=False)
    return replace(
        read_common(config.with_defaults(max_position_embeddings=2048), architecture),
        qkv_bias=config.get_bool("attention_bias"),
        output_bias=config.get_bool("attention_bias"),
        mlp_bias=config.get_bool("mlp_bias"),
    )
