"""RoBERTa and XLM-R: BERT with positions that start after the padding's, and another head."""

from dataclasses import replace

from engine.models.config import EncoderConfig, ModelConfig
from engine.models.families import bert
from engine.models.hf_config import HFConfig

NAMES = {"model": "roberta", "pooler_dense": "classifier.dense", "score": "classifier.out_proj"}


def read(config: HFConfig) -> ModelConfig:
    vocab_size = 50_265 if config.get("model_type") == "roberta" else 30_522
    config = config.with_defaults(vocab_size=vocab_size, pad_token_id=1, type_vocab_size=2)
    model, first = bert.read(config), config.get_count("pad_token_id") + 1
    if model.max_position_embeddings <= first:
        raise config.error("max_position_embeddings must be above pad_token_id + 1")
    types, unused = config.get_count("type_vocab_size"), ("lm_head.", "pooler.")
    return replace(
        model,
        max_position_embeddings=model.max_position_embeddings - first,
        encoder=EncoderConfig(types, first_position=first, unused=unused),
        dropout=model.dropout._replace(pooler_input=model.dropout.classifier),
        names=bert.NAMES | NAMES,
    )
