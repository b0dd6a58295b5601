"""The padding token that transformers needs to run a classifier on a batch."""

from engine.data.tokenization.tokenizer import Tokenizer
from engine.formats.tokenizer import TokenizerFolder


def with_pad_token(saved: TokenizerFolder) -> TokenizerFolder:
    """Return the tokenizer with a pad_token that never ends a text, as pooling would skip it."""
    if not saved.file.exists():
        return saved
    closing_ids = Tokenizer(saved).closing_ids
    usable = [x.content for x in saved.added_tokens if x.special and x.id not in closing_ids]
    preferred = (saved.special.get(f"{name}_token") for name in ("pad", "eos", "unk"))
    token = next((text for text in (*preferred, *usable) if text in usable), None)
    return saved.with_special(pad_token=token) if token else saved
