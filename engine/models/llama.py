"""The Llama family, which includes SmolLM2 and TinyLlama."""

from engine.models.config import ConfigFile, DecoderConfig
from engine.models.frequencies import rope_frequencies, rope_theta


def read_config(config: ConfigFile) -> DecoderConfig:
    config.require(
        architectures=["LlamaForCausalLM"],
        hidden_act="silu",
        attention_bias=False,
        mlp_bias=False,
        rope_interleaved=False,
    )
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, head_size = (
        config.count("num_key_value_heads", heads),
        config.count("head_dim", width // heads),
    )
    if heads % kv_heads:
        raise config.error("num_attention_heads must be a multiple of num_key_value_heads")
    if head_size % 2:
        raise config.error(f"the head size must be even, not {head_size}")
    return DecoderConfig(
        family="llama",
        vocabulary=config.count("vocab_size"),
        width=width,
        mlp_width=config.count("intermediate_size"),
        layers=config.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=config.count("max_position_embeddings", 2048),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied=bool(config.get("tie_word_embeddings")),
        rope_theta=rope_theta(config),
        rope_frequencies=rope_frequencies(config, head_size),
    )
