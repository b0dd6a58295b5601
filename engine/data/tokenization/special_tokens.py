"""Detection and escaping of special tokens that occur in the text of messages."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import tokenizers

from engine.data.tokenization.tokenizer import Tokenizer
from engine.errors import InputError
from engine.formats.tokenizer import SavedTokenizer

SAMPLE = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
TAG = re.compile(r"\s*[<\[]")
WITHIN_ANSWERS = re.compile("think|thought|reason|tool", re.I)  # tags that belong in a message
ESCAPE = 0xF0000  # private-use characters, of which one replaces a token's first


class SpecialTokens:
    """A model's BOS, EOS and turn markers, and a way to tokenize them as plain text.

    For that, those within a message are escaped before it is rendered. Escaped or not, a token has
    the same length, so offsets into the rendering hold.
    """

    def __init__(self, tokenizer: Tokenizer, saved: SavedTokenizer):
        self._tokenizer, self._saved = tokenizer, saved
        texts = {saved.special.get(name, "") for name in ("bos_token", "eos_token")}
        for start in (0, 1) if tokenizer.template else ():  # some reject a system prompt
            with suppress(InputError):
                assert tokenizer.template is not None
                ids = tokenizer.encode(tokenizer.template.render(SAMPLE[start:]))[0]
                added = tokenizer.added_ids.intersection(ids)
                texts |= {tokenizer.decode([x], markers=True) for x in added}
        texts = {x.strip() for x in texts if TAG.match(x) and not WITHIN_ANSWERS.search(x)}
        self._escaped = {x: chr(ESCAPE + ord(x[0])) + x[1:] for x in texts}
        self._swapped = self._escaped | {escaped: x for x, escaped in self._escaped.items()}
        self._tokens, self._either = _any_of(self._escaped), _any_of(self._swapped)

    def first_in(self, text: str) -> str | None:
        return found[0] if (found := self._tokens.search(text)) else None

    def escaped(self, value: Any) -> Any:
        """Return a value with these tokens escaped in all of its strings."""
        return _mapped(value, lambda text: self._tokens.sub(lambda x: self._escaped[x[0]], text))

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Tokenize a text, treating the tokens that were escaped in it as plain text."""
        swapped = self._either.sub(lambda x: self._swapped[x[0]], text)
        tokenizer, ids = self._renamed
        encoding = tokenizer.encode(swapped, add_special_tokens=False)
        return [ids.get(token, token) for token in encoding.ids], encoding.offsets

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[int, Any]]:
        """A tokenizer that knows these tokens only when escaped, and its ids mapped to the real."""
        definition = json.loads(self._saved.definition)
        definition |= dict.fromkeys(("post_processor", "truncation", "padding"))
        for token in definition["added_tokens"]:
            token["content"] = self._escaped.get(token["content"], token["content"])
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
        added = tokenizer.get_added_tokens_decoder().items()
        texts = {token: self._swapped.get(x.content, x.content) for token, x in added}
        return tokenizer, {token: self._tokenizer.id_of(text) for token, text in texts.items()}


def _any_of(texts: dict[str, str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return type(value)(_mapped(item, change) for item in value)
    return change(value) if isinstance(value, str) else value
