"""A model's tokenizer, with its chat template and special tokens."""

from collections.abc import Sequence
from datetime import date

import tokenizers

from engine.data.chat.template import ChatTemplate
from engine.data.formats import harmony
from engine.data.formats.tool_calls import MARKUP
from engine.data.tokenization.texts import PairLayout
from engine.errors import InputError
from engine.formats.tokenizer import SavedTokenizer, TokenizerFolder


class Tokenizer:
    """A wrapper of a `tokenizers` tokenizer, with its compiled chat template and special ids."""

    def __init__(self, saved: SavedTokenizer, day: date | None = None):
        definition, self._file = saved.definition, saved.file
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"not a readable tokenizer: {error}", saved.file) from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        sample = self._tokenizer.encode("a")
        self.opening_ids: list[int] = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]
        last = max((i for i, x in enumerate(sample.special_tokens_mask) if not x), default=0)
        self.closing_ids: list[int] = sample.ids[last + 1 :]
        self.pair_layout = PairLayout.of(self._tokenizer.encode("a", "a"))
        # Post-processing only adds those tokens, and trims the offsets that spans are matched by.
        self._tokenizer.post_processor = None
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_ids = set(added)
        self.marker_ids = {token for token, details in added.items() if details.special}
        contents = {x.content for x in added.values()}
        self.uses_harmony = contents >= {harmony.CHANNEL, harmony.MESSAGE}
        shown = MARKUP | harmony.MARKUP if self.uses_harmony else MARKUP
        self._hidden_ids = {x for x in self.marker_ids if added[x].content not in shown}

        special, chat = saved.special, saved.template
        self.eos_id: int | None = self._tokenizer.token_to_id(special.get("eos_token", ""))
        if self.eos_id is not None:
            self.marker_ids.add(self.eos_id)
        self.template = ChatTemplate(chat.source, special, chat.file, day) if chat else None

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Return a text's token ids, without added special tokens, and their character offsets."""
        try:
            encoding = self._tokenizer.encode(text, add_special_tokens=False)
        except Exception as error:
            raise InputError(f"the text cannot be tokenized: {error}") from None
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # which cannot be imported
                raise
            # Such as when one of its patterns reaches the library's limit on backtracking.
            raise InputError(f"this tokenizer fails on a text: {error}", self._file) from None
        return encoding.ids, encoding.offsets

    def id_of(self, text: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(text)
        return token

    def texts(self) -> dict[int, str]:
        """Return the vocabulary as a map from id to token."""
        return {token: text for text, token in self._tokenizer.get_vocab().items()}

    def decode(self, ids: Sequence[int], *, markers: bool = False) -> str:
        """Return the text of some ids. Without `markers`, only `MARKUP` of its special tokens."""
        kept = [token for token in ids if markers or token not in self._hidden_ids]
        return str(self._tokenizer.decode(kept, skip_special_tokens=False))


def with_pad_token(saved: TokenizerFolder) -> TokenizerFolder:
    """Return the tokenizer with a pad_token that never ends a text, as pooling would skip it.

    transformers needs one to run a classifier on a batch.
    """
    if not saved.file.exists():
        return saved
    closing_ids = Tokenizer(saved).closing_ids
    usable = [x.content for x in saved.added_tokens if x.special and x.id not in closing_ids]
    preferred = (saved.special.get(f"{name}_token") for name in ("pad", "eos", "unk"))
    token = next((text for text in (*preferred, *usable) if text in usable), None)
    return saved.with_special(pad_token=token) if token else saved
