"""Llama 2 and 3, and the many models in their layout, such as SmolLM2."""

from engine.models.config import ModelConfig
from engine.models.families.common import attention_biases, read_common
from engine.models.hf_config import HFConfig


def read(config: HFConfig) -> ModelConfig:
    config.require(rope_interleaved=False)
    model = read_common(config.with_defaults(max_position_embeddings=2048))
    model = model.with_attention(**attention_biases(config))
    return model.with_mlp(bias=config.get_bool("mlp_bias"))
