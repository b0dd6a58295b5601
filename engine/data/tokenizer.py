"""A model's tokenizer, with its chat template and special tokens."""

from collections.abc import Sequence

import tokenizers

from engine.data.template import ChatTemplate
from engine.errors import InputError
from engine.formats.tokenizer import SavedTokenizer


class Tokenizer:
    def __init__(self, saved: SavedTokenizer):
        definition = saved.definition
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"not a readable tokenizer: {error}", saved.file) from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        sample = self._tokenizer.encode("a")
        self.opening_ids: list[int] = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]
        # Post-processing only adds those tokens, and trims the offsets that spans are matched by.
        self._tokenizer.post_processor = None
        added = self._tokenizer.get_added_tokens_decoder()
        self.marker_ids = {token for token, details in added.items() if details.special}

        special, template = saved.special, saved.template
        self.eos_id: int | None = self._tokenizer.token_to_id(special.get("eos_token", ""))
        if self.eos_id is not None:
            self.marker_ids.add(self.eos_id)
        self.template = ChatTemplate(template.source, special, template.file) if template else None

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, with nothing added, and the characters that each covers."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def texts(self) -> dict[int, str]:
        """Every token by its id, as the tokenizer spells it."""
        return {token: text for text, token in self._tokenizer.get_vocab().items()}

    def decode(self, ids: Sequence[int], *, markers: bool = False) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=not markers))
