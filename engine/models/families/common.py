"""Reading the config.json keys that most families share."""

from collections.abc import Callable
from dataclasses import replace

from engine.models.config import MAX_LAYERS, DecoderConfig, HFConfig, LayerConfig
from engine.models.rotary import read_rope, rope_section

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
SLIDING, FULL = "sliding_attention", "full_attention"


def read_common(config: HFConfig, architecture: str, partial_rope: bool = False) -> DecoderConfig:
    config.require(architectures=[architecture], use_bidirectional_attention=False)
    config = config.with_defaults(hidden_act="silu", rms_norm_eps=1e-6)
    hidden_size, heads = config.get_int("hidden_size"), config.get_int("num_attention_heads")
    kv_heads = config.get_int("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error("num_attention_heads must be a multiple of num_key_value_heads")
    head_dim = config.get_int("head_dim", hidden_size // heads, limit=1 << 16)
    rope = rope_section(config)
    if not partial_rope or rope.get_float("partial_rotary_factor", 1) > 1:
        rope.require(partial_rotary_factor=1.0)
    rope_dim = int(head_dim * rope.get_float("partial_rotary_factor", 1))
    layer = LayerConfig(read_rope(config, rope, rope_dim))
    vocab_size, pad_id = config.get_int("vocab_size"), config.get("pad_token_id")
    return DecoderConfig(
        family=config.get("model_type"),
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=config.get_int("intermediate_size"),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=config.get_int("max_position_embeddings"),
        norm_eps=config.get_float("rms_norm_eps"),
        tie_embeddings=config.get_bool("tie_word_embeddings"),
        layers=(layer,) * config.get_int("num_hidden_layers", limit=MAX_LAYERS),
        activation=config.get_choice("hidden_act", ACTIVATIONS),
        pad_token_id=pad_id % vocab_size if type(pad_id) is int and pad_id < vocab_size else None,
    )


def sliding_layers(config: HFConfig, num_layers: int, rule: Callable[[int], bool]) -> list[bool]:
    """Return which layers use a sliding window, by layer_types or else by the family's `rule`."""
    if config.get("layer_types") is None:
        return list(map(rule, range(num_layers)))
    types = config.get_list("layer_types", num_layers)
    return [x.get_choice("layer_types", {SLIDING: True, FULL: False}) for x in types]


def with_windows(model: DecoderConfig, config: HFConfig, sliding: list[bool]) -> DecoderConfig:
    if config.get("sliding_window") is None:
        return model
    window = config.get_int("sliding_window")
    pairs = zip(model.layers, sliding, strict=True)
    layers = tuple(x._replace(window=window) if slides else x for x, slides in pairs)
    return replace(model, layers=layers)
