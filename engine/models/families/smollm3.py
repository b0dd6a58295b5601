"""SmolLM3: Llama, with some layers that have no RoPE."""

from dataclasses import replace

from engine.models.config import ConfigFile, DecoderConfig, Layer
from engine.models.families import llama
from engine.models.families.common import sliding_layers, with_windows


def read(config: ConfigFile) -> DecoderConfig:
    config = config.with_defaults(
        num_key_value_heads=4,
        max_position_embeddings=32_768,
        rope_theta=2e6,
        tie_word_embeddings=True,
        pad_token_id=128_004,
    )
    model, interval = (
        llama.read(config, "SmolLM3ForCausalLM"),
        config.count("no_rope_layer_interval", 4),
    )
    turns = [(layer + 1) % interval > 0 for layer in range(model.layers)]
    if config.get("no_rope_layers") is not None:  # despite its name, 1 is for a layer with RoPE
        turns = [x.flag("no_rope_layers") for x in config.each("no_rope_layers", model.layers)]
    model = replace(model, blocks=tuple(model.blocks[0] if x else Layer(None) for x in turns))
    slides = config.flag("use_sliding_window")
    sliding = sliding_layers(config, model.layers, lambda layer: slides and not turns[layer])
    return with_windows(model, config, sliding)
