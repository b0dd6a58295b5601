"""Training the rows of the tokens that the data uses and the base model never learnt."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np

from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError
from engine.events import info, warn
from engine.graph.dtypes import HostArray
from engine.models.config import HEAD
from engine.models.loading import meta_model
from engine.models.untrained import untrained_tokens
from engine.nn.lora import EMBEDDING_A
from engine.train.model_setup import ModelSetup
from entrenar.text import counted

TOKENS_NAMED = 8


def with_untrained_tokens(
    setup: ModelSetup, tokenizer: ExampleTokenizer, used: HostArray, may_train: bool
) -> ModelSetup:
    """Train the used tokens that the base never did as new tokens, or warn if that cannot be."""
    config, settings = setup.config, setup.lora
    layer, slots = config.embeddings.removesuffix(".weight"), setup.attach(meta_model(config))
    used = np.setdiff1d(used, settings.token_rows.get(layer, []) if settings else []).astype(int)
    problem = "adapters on its blocks cannot learn them; set lora.modules_to_save to "
    problem += f"[{layer.rpartition('.')[2]}{', lm_head' * config.has_lm_head}]"
    if config.embeddings in slots or layer + EMBEDDING_A in slots:
        is_trained_by_head = config.tie_embeddings and config.has_lm_head
        used = used[:0] if is_trained_by_head else used[used == config.pad_token_id]
        problem = "its row gets no gradient, as it is the pad_token_id of the model's config.json"
        may_train = False
    added = {token.id for token in setup.tokenizer.added_tokens}
    found = len(used) and untrained_tokens(setup.base_weights(), config.embeddings, used, added)
    if not found:
        return setup
    texts = {token: str(token) for token in found}
    if tokenizer.has_tokenizer:
        texts = {token: tokenizer.raw.decode([token], markers=True) for token in found}
    tokens = f"{counted(len(found), 'token')} that the base model seems never to have trained"
    tokens += f" ({', '.join(list(texts.values())[:TOKENS_NAMED])})"
    if may_train and not setup.start.adapter:
        pieces = {x: _pieces(text, tokenizer, found) or [x] for x, text in texts.items()}
        new_tokens, known = {**setup.new_tokens, **pieces}, _known_to_head(setup, found)
        with suppress(InputError):  # beside an adapter on lm_head
            extended = replace(setup, new_tokens=new_tokens, known_to_head=known)
            extended.attach(meta_model(extended.config))
            info(f"tokens training the rows of {tokens}")
            return extended
    warn(f"the data uses {tokens}, and {problem}")
    return setup


def _known_to_head(setup: ModelSetup, tokens: list[int]) -> set[int]:
    """Return the tokens that an untied head was trained on, such as an EOS that also pads."""
    if not setup.config.has_own_head:
        return set()
    return {*tokens} - {*untrained_tokens(setup.base_weights(), HEAD, np.array(tokens), tokens)}


def _pieces(text: str, tokenizer: ExampleTokenizer, untrained: Collection[int]) -> list[int]:
    """Return the trained tokens that make up a text, which is cut so as not to match whole."""
    parts = (text[:1], text[1:]) if tokenizer.has_tokenizer else ()
    ids = (token for part in parts for token in tokenizer.raw.encode(part)[0])
    return [token for token in ids if token not in untrained and token < tokenizer.vocab_size]
