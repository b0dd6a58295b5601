"""BERT, and the many models in its layout, such as MiniLM, E5 and BGE."""

from engine.models.config import (
    MAX_LAYERS,
    AttentionConfig,
    DropoutConfig,
    EncoderConfig,
    LayerConfig,
    MLPConfig,
    ModelConfig,
)
from engine.models.families.common import ENCODER_ACTIVATIONS
from engine.models.hf_config import HFConfig

NAMES = {
    **{"model": "bert", "layers": "encoder.layer", "self_attn": "attention", "mlp": ""},
    "embed_tokens": "embeddings.word_embeddings",
    "embed_positions": "embeddings.position_embeddings",
    "embed_token_types": "embeddings.token_type_embeddings",
    "embed_norm": "embeddings.LayerNorm",
    **{"q_proj": "self.query", "k_proj": "self.key", "v_proj": "self.value"},
    **{"o_proj": "output.dense", "attn_norm": "attention.output.LayerNorm"},
    **{"up_proj": "intermediate.dense", "down_proj": "output.dense"},
    **{"mlp_norm": "output.LayerNorm", "pooler_dense": "bert.pooler.dense", "score": "classifier"},
}
DEFAULTS = {
    **{"vocab_size": 30_522, "hidden_size": 768, "intermediate_size": 3072, "hidden_act": "gelu"},
    **{"num_hidden_layers": 12, "num_attention_heads": 12, "max_position_embeddings": 512},
    **{"type_vocab_size": 2, "layer_norm_eps": 1e-12, "pad_token_id": 0},
}


def read(config: HFConfig) -> ModelConfig:
    config = config.with_defaults(**DEFAULTS)
    config.require(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    width, heads = config.get_int("hidden_size"), config.get_int("num_attention_heads")
    if width % heads:
        raise config.error("hidden_size must be a multiple of num_attention_heads")
    attention = AttentionConfig(
        heads, heads, width // heads, qkv_bias=True, output_bias=True, is_causal=False
    )
    activation = config.get_choice("hidden_act", ENCODER_ACTIVATIONS)
    mlp = MLPConfig(config.get_int("intermediate_size"), activation, gated=False, bias=True)
    hidden = config.get_probability("hidden_dropout_prob", 0.1)
    pad_id = config.get("pad_token_id")
    return ModelConfig(
        family=config.get("model_type"),
        vocab_size=config.get_int("vocab_size"),
        hidden_size=width,
        max_position_embeddings=config.get_int("max_position_embeddings"),
        norm_eps=config.get_float("layer_norm_eps"),
        tie_embeddings=False,
        layers=(LayerConfig(attention, mlp),)
        * config.get_int("num_hidden_layers", limit=MAX_LAYERS),
        norm="layer",
        learned_positions=True,
        pad_token_id=None if pad_id is None else config.get_count("pad_token_id"),
        encoder=EncoderConfig(config.get_count("type_vocab_size"), unused=("cls.",)),
        dropout=DropoutConfig(
            embeddings=hidden,
            attention=config.get_probability("attention_probs_dropout_prob", 0.1),
            attention_output=hidden,
            mlp_output=hidden,
            classifier=config.get_probability("classifier_dropout", hidden),
        ),
        names=NAMES,
    )
