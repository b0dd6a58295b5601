"""Tiny random encoders and embedding models of each family, saved by transformers."""

import string

import torch
import transformers
from tokenizers import Tokenizer, processors

from tests.support import families, models

SIZES = {
    **{"vocab_size": 328, "hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "max_position_embeddings": 64, "initializer_range": 0.15},
}
MODERNBERT = {
    **{"local_attention": 6, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"},
    **{f"{x}_token_id": 0 for x in ("pad", "bos", "eos", "cls", "sep")},
}
BIASES = {f"{x}_bias": True for x in ("norm", "attention", "mlp", "classifier")}
ENCODERS = {
    "bert": ("bert", {}),
    "roberta": ("roberta", {"type_vocab_size": 1}),
    "xlm-roberta": ("xlm-roberta", {"hidden_act": "gelu_new", "layer_norm_eps": 1e-3}),
    "distilbert": ("distilbert", {"hidden_dim": 56}),
    "modernbert": ("modernbert", MODERNBERT),
    "modernbert, with biases": ("modernbert", MODERNBERT | BIASES | {"classifier_pooling": "cls"}),
}
# Decoders that are published without a head, each with a family and its changes.
EMBEDDERS = {
    "embeddinggemma": ("gemma3", {"use_bidirectional_attention": True, "sliding_window": 6}),
    "qwen3-embedding": ("qwen3", {}),
}


def save_wordpiece(folder, has_token_types):
    kind = transformers.BertTokenizer if has_token_types else transformers.DistilBertTokenizer
    letters = [*string.ascii_lowercase, *string.digits]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *models.WORDS, *string.punctuation]
    pieces += [*letters, *(f"##{x}" for x in letters)]
    kind(vocab={piece: number for number, piece in enumerate(pieces)}).save_pretrained(folder)


def save_byte_level(folder):
    """With RoBERTa's special tokens, at RoBERTa's ids."""
    text = models.save_tokenizer(folder).backend_tokenizer.to_str()
    tokenizer = Tokenizer.from_str(
        text.replace("<|im_start|>", "<pad>").replace("<|im_end|>", "</s>")
    )
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    (folder / "chat_template.jinja").unlink()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")
    wrapped.save_pretrained(folder)


def save(folder, name, head="ForMaskedLM", **changes):
    if name in EMBEDDERS:
        family, options = EMBEDDERS[name]
        families.save(folder, family, num_hidden_layers=6 if family == "gemma3" else 2, **options)
        transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)
        (folder / "generation_config.json").unlink()
        save_byte_level(folder)
        return folder
    kind, options = ENCODERS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options | changes)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    for weight in model.state_dict().values():
        if weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
        else:
            weight.normal_(0, 0.15)
    model.save_pretrained(folder)
    if "roberta" in kind:
        save_byte_level(folder)
    else:
        save_wordpiece(folder, has_token_types=kind == "bert")
    return folder
