"""GPT-2: learned positions, LayerNorm, biases, and an MLP without a gate."""

from engine.models.config import (
    MAX_LAYERS,
    AttentionConfig,
    DropoutConfig,
    LayerConfig,
    MLPConfig,
    ModelConfig,
)
from engine.models.families.common import ACTIVATIONS
from engine.models.hf_config import HFConfig

NAMES = {
    **{"model": "transformer", "embed_tokens": "wte", "embed_positions": "wpe", "norm": "ln_f"},
    **{"layers": "h", "input_layernorm": "ln_1", "post_attention_layernorm": "ln_2"},
    **{"self_attn": "attn", "qkv_proj": "c_attn", "o_proj": "c_proj"},
    **{"up_proj": "c_fc", "down_proj": "c_proj"},
    "num_hidden_layers": "n_layer",
}
DROPOUTS = ("embd", "attn", "resid")


def read(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(activation_function="gelu_new", tie_word_embeddings=True)
    config.require(add_cross_attention=False, scale_attn_by_inverse_layer_idx=False)
    n_embd, n_head = config.get_int("n_embd", 768), config.get_int("n_head", 12)
    if n_embd % n_head:
        raise config.error("n_embd must be a multiple of n_head")
    scale = None if config.get("scale_attn_weights", True) else 1.0
    attention = AttentionConfig(
        n_head, n_head, n_embd // n_head, scale=scale, qkv_bias=True, output_bias=True, fused=True
    )
    activation = config.get_choice("activation_function", ACTIVATIONS)
    mlp = MLPConfig(config.get_int("n_inner", 4 * n_embd), activation, gated=False, bias=True)
    embeddings, weights, outputs = (config.get_probability(f"{x}_pdrop", 0.1) for x in DROPOUTS)
    return ModelConfig(
        family="gpt2",
        vocab_size=config.get_int("vocab_size", 50_257),
        hidden_size=n_embd,
        max_position_embeddings=config.get_int("n_positions", 1024),
        norm_eps=config.get_float("layer_norm_epsilon", 1e-5),
        tie_embeddings=config.get_bool("tie_word_embeddings"),
        layers=(LayerConfig(attention, mlp),) * config.get_int("n_layer", 12, limit=MAX_LAYERS),
        norm="layer",
        learned_positions=True,
        dropout=DropoutConfig(embeddings, weights, outputs, mlp_output=outputs),
        names=NAMES,
        transposed=True,
    )
