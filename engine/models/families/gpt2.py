"""GPT-2: learned positions, LayerNorm, biases, and an MLP without a gate."""

from engine.models.config import MOST_LAYERS, ConfigFile, DecoderConfig, Layer
from engine.models.families.common import ACTIVATIONS

NAMES = {
    **{"model": "transformer", "embed_tokens": "wte", "embed_positions": "wpe", "norm": "ln_f"},
    **{"layers": "h", "input_layernorm": "ln_1", "post_attention_layernorm": "ln_2"},
    **{"self_attn": "attn", "qkv_proj": "c_attn", "o_proj": "c_proj"},
    **{"up_proj": "c_fc", "down_proj": "c_proj"},
    "num_hidden_layers": "n_layer",
}


def read(config: ConfigFile) -> DecoderConfig:
    config = config.with_defaults(activation_function="gelu_new", tie_word_embeddings=True)
    config.require(
        architectures=["GPT2LMHeadModel"],
        add_cross_attention=False,
        scale_attn_by_inverse_layer_idx=False,
    )
    width, heads = config.count("n_embd", 768), config.count("n_head", 12)
    if width % heads:
        raise config.error("n_embd must be a multiple of n_head")
    return DecoderConfig(
        family="gpt2",
        vocabulary=config.count("vocab_size", 50_257),
        width=width,
        mlp_width=config.count("n_inner", 4 * width),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        context=config.count("n_positions", 1024),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        tied=config.flag("tie_word_embeddings"),
        blocks=(Layer(None),) * config.count("n_layer", 12, most=MOST_LAYERS),
        norm="layer",
        activation=config.choice("activation_function", ACTIVATIONS),
        gated=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        attention_scale=None if config.get("scale_attn_weights", True) else 1.0,
        learned_positions=True,
        names=NAMES,
        fused=True,
        transposed=True,
    )
