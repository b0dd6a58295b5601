"""GPT-2: learned positions, LayerNorm, biases, and an MLP without a gate."""

from engine.models.config import MAX_LAYERS, DecoderConfig, HFConfig, LayerConfig
from engine.models.families.common import ACTIVATIONS

NAMES = {
    **{"model": "transformer", "embed_tokens": "wte", "embed_positions": "wpe", "norm": "ln_f"},
    **{"layers": "h", "input_layernorm": "ln_1", "post_attention_layernorm": "ln_2"},
    **{"self_attn": "attn", "qkv_proj": "c_attn", "o_proj": "c_proj"},
    **{"up_proj": "c_fc", "down_proj": "c_proj"},
    "num_hidden_layers": "n_layer",
}


def read(config: HFConfig) -> DecoderConfig:
    config = config.with_defaults(activation_function="gelu_new", tie_word_embeddings=True)
    config.require(
        architectures=["GPT2LMHeadModel"],
        add_cross_attention=False,
        scale_attn_by_inverse_layer_idx=False,
    )
    n_embd, n_head = config.get_int("n_embd", 768), config.get_int("n_head", 12)
    if n_embd % n_head:
        raise config.error("n_embd must be a multiple of n_head")
    return DecoderConfig(
        family="gpt2",
        vocab_size=config.get_int("vocab_size", 50_257),
        hidden_size=n_embd,
        intermediate_size=config.get_int("n_inner", 4 * n_embd),
        num_heads=n_head,
        num_kv_heads=n_head,
        head_dim=n_embd // n_head,
        max_position_embeddings=config.get_int("n_positions", 1024),
        norm_eps=config.get_float("layer_norm_epsilon", 1e-5),
        tie_embeddings=config.get_bool("tie_word_embeddings"),
        layers=(LayerConfig(None),) * config.get_int("n_layer", 12, limit=MAX_LAYERS),
        norm="layer",
        activation=config.get_choice("activation_function", ACTIVATIONS),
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
