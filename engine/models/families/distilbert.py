"""DistilBERT: BERT without token types, under other names, with a ReLU in its head."""

from dataclasses import replace

from engine.models.config import DropoutConfig, EncoderConfig, ModelConfig
from engine.models.families import bert
from engine.models.hf_config import HFConfig

NAMES = {
    **{"model": "distilbert", "layers": "transformer.layer", "mlp": "ffn"},
    **{"q_proj": "q_lin", "k_proj": "k_lin", "v_proj": "v_lin", "o_proj": "out_lin"},
    **{"attn_norm": "sa_layer_norm", "mlp_norm": "output_layer_norm"},
    **{"up_proj": "lin1", "down_proj": "lin2", "pooler_dense": "pre_classifier"},
    "num_hidden_layers": "n_layers",
}


def read(config: HFConfig) -> ModelConfig:
    as_bert = config.with_values(
        hidden_size=config.get_int("dim", 768),
        intermediate_size=config.get_int("hidden_dim", 3072),
        num_hidden_layers=config.get_int("n_layers", 6),
        num_attention_heads=config.get_int("n_heads", 12),
        hidden_act=config.get("activation", "gelu"),
        layer_norm_eps=1e-12,
    )
    hidden = config.get_probability("dropout", 0.1)
    return replace(
        bert.read(as_bert),
        encoder=EncoderConfig(0, pooler_activation="relu", unused=("vocab_",)),
        dropout=DropoutConfig(
            embeddings=hidden,
            attention=config.get_probability("attention_dropout", 0.1),
            mlp_output=hidden,
            classifier=config.get_probability("seq_classif_dropout", 0.2),
        ),
        names=bert.NAMES | NAMES,
    )
