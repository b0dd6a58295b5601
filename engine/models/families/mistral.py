"""Mistral: Llama, with a sliding window in every layer."""

from engine.models.config import DecoderConfig, HFConfig
from engine.models.families.common import read_common, sliding_layers, with_windows


def read(config: HFConfig) -> DecoderConfig:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096
    )
    model = read_common(config, "MistralForCausalLM")
    sliding = sliding_layers(config, model.num_layers, lambda layer: True)
    return with_windows(model, config, sliding)
