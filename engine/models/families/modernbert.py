"""ModernBERT: a pre-norm encoder with RoPE, a gated MLP, and windows in most layers."""

from dataclasses import replace

from engine.models.config import FULL, SLIDING, DropoutConfig, EncoderConfig, ModelConfig
from engine.models.families import common
from engine.models.hf_config import HFConfig

NAMES = {
    **{"embed_tokens": "embeddings.tok_embeddings", "embed_norm": "embeddings.norm"},
    **{"self_attn": "attn", "qkv_proj": "Wqkv", "o_proj": "Wo", "norm": "final_norm"},
    **{"gate_up_proj": "Wi", "down_proj": "Wo"},
    **{"pooler_dense": "head.dense", "pooler_norm": "head.norm", "score": "classifier"},
}
DEFAULTS = {
    **{"vocab_size": 50_368, "hidden_size": 768, "intermediate_size": 1152, "pad_token_id": 50_283},
    **{"num_hidden_layers": 22, "num_attention_heads": 12, "max_position_embeddings": 8192},
    **{"hidden_activation": "gelu", "classifier_activation": "gelu", "classifier_pooling": "cls"},
}


def read(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(**DEFAULTS)
    config.require(rope_scaling=None, classifier_activation="gelu")
    configs = common.by_layer_type(config)
    full = configs[FULL].with_values(rope_theta=config.get("global_rope_theta", 160_000))
    local = configs[SLIDING].with_values(rope_theta=config.get("local_rope_theta", 10_000))
    model = common.read_common(full.with_values(hidden_act="silu"))
    window = config.get_int("local_attention", 128) // 2 + 1
    windowed = replace(common.read_attention(local), window=window)
    period = config.get_int("global_attn_every_n_layers", 3)
    sliding = common.sliding_layers(config, lambda layer: layer % period > 0)
    model = model.with_mixers(windowed if slides else model.attention for slides in sliding)
    model = model.with_attention(is_causal=False, fused=True, **common.attention_biases(config))
    activation = config.get_choice("hidden_activation", common.ENCODER_ACTIVATIONS)
    attention_dropout = config.get_probability("attention_dropout")
    return replace(
        model.with_mlp(activation=activation, fused=True, bias=config.get_bool("mlp_bias")),
        norm="layer" if config.get_bool("norm_bias") else "layer without bias",
        norm_eps=config.get_float("norm_eps", 1e-5),
        tie_embeddings=False,
        encoder=EncoderConfig(
            type_vocab_size=0,
            post_norm=False,
            pooling=config.get_choice("classifier_pooling", {"cls": "cls", "mean": "mean"}),
            pooler_activation="gelu_exact",
            pooler_bias=config.get_bool("classifier_bias"),
            unused=("decoder.",),
        ),
        dropout=DropoutConfig(
            embeddings=config.get_probability("embedding_dropout"),
            attention=attention_dropout,
            attention_output=attention_dropout,
            activation=config.get_probability("mlp_dropout"),
            classifier=config.get_probability("classifier_dropout"),
        ),
        names=NAMES,
    )
