"""SmolLM3: Llama, with some layers that have no RoPE."""

from dataclasses import replace

from engine.models.config import ModelConfig
from engine.models.families import llama
from engine.models.families.common import sliding_layers, with_windows
from engine.models.hf_config import HFConfig


def read(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(
        num_key_value_heads=4,
        max_position_embeddings=32_768,
        rope_theta=2e6,
        tie_word_embeddings=True,
        pad_token_id=128_004,
    )
    model = llama.read(config)
    depth, interval = model.num_layers, config.get_int("no_rope_layer_interval", 4)
    has_rope = [(layer + 1) % interval > 0 for layer in range(depth)]
    if config.get("no_rope_layers") is not None:  # despite its name, 1 is for a layer with RoPE
        has_rope = [x.get_bool("no_rope_layers") for x in config.get_list("no_rope_layers", depth)]
    without = replace(model.attention, rotary=None)
    model = model.with_mixers(model.attention if x else without for x in has_rope)
    slides = config.get_bool("use_sliding_window")
    sliding = sliding_layers(config, lambda layer: slides and not has_rope[layer])
    return with_windows(model, config, sliding)
