"""The keys that most families share."""

from collections.abc import Callable
from dataclasses import replace

from engine.models.config import MOST_LAYERS, ConfigFile, DecoderConfig, Layer
from engine.models.rotary import read_rotary, rope_section

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
SLIDING, FULL = "sliding_attention", "full_attention"


def read_common(config: ConfigFile, architecture: str, partial_rope: bool = False) -> DecoderConfig:
    config.require(architectures=[architecture], use_bidirectional_attention=False)
    config = config.with_defaults(hidden_act="silu", rms_norm_eps=1e-6)
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error("num_attention_heads must be a multiple of num_key_value_heads")
    head_size, rope = config.count("head_dim", width // heads, most=1 << 16), rope_section(config)
    if not partial_rope or rope.number("partial_rotary_factor", 1) > 1:
        rope.require(partial_rotary_factor=1.0)
    rotary = read_rotary(config, rope, int(head_size * rope.number("partial_rotary_factor", 1)))
    vocabulary, padding = config.count("vocab_size"), config.get("pad_token_id")
    return DecoderConfig(
        family=config.get("model_type"),
        vocabulary=vocabulary,
        width=width,
        mlp_width=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=config.count("max_position_embeddings"),
        norm_eps=config.number("rms_norm_eps"),
        tied=config.flag("tie_word_embeddings"),
        blocks=(Layer(rotary),) * config.count("num_hidden_layers", most=MOST_LAYERS),
        activation=config.choice("hidden_act", ACTIVATIONS),
        padding_id=padding % vocabulary if type(padding) is int and padding < vocabulary else None,
    )


def sliding_layers(config: ConfigFile, count: int, rule: Callable[[int], bool]) -> list[bool]:
    """Those that layer_types marks or, without it, that the family's `rule` does."""
    if config.get("layer_types") is None:
        return list(map(rule, range(count)))
    meanings = {SLIDING: True, FULL: False}
    return [x.choice("layer_types", meanings) for x in config.each("layer_types", count)]


def with_windows(model: DecoderConfig, config: ConfigFile, sliding: list[bool]) -> DecoderConfig:
    if config.get("sliding_window") is None:
        return model
    window = config.count("sliding_window")
    blocks = zip(model.blocks, sliding, strict=True)
    return replace(model, blocks=tuple(x._replace(window=window) if s else x for x, s in blocks))
