"""What an adapter changes in its base: the head, and the embeddings' size, tying and rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from engine.data.labels import Labels
from engine.errors import InputError, placed
from engine.formats.peft import SavedAdapter
from engine.formats.sentence_transformers import SentenceConfig
from engine.formats.weights import TensorInfo, Weights, check_shapes, joined
from engine.graph.dtypes import HostArray
from engine.models.config import HEAD, ModelConfig
from engine.models.loading import meta_model, stored_shapes
from engine.nn.adapters import adapted_layers, attach, linear_layers, saved_weights
from engine.nn.embedding import table_layers
from engine.nn.layer import Layer
from engine.nn.lora import TOKEN_ROWS, LoraConfig
from engine.seeds import Purpose, make_rng

INITIALIZER_RANGE = 0.02  # as in transformers


class Rows(NamedTuple):
    """New values for some tokens' rows of the embeddings or the LM head."""

    ids: HostArray
    values: HostArray


def resized_config(config: ModelConfig, lora: LoraConfig, vocab_size: int) -> ModelConfig:
    """Return the config with a new vocabulary size, untied if the adapter requires it.

    As in PEFT, an adapter on one of two tied weights leaves the other as it was. Only trainable
    token rows stay shared.
    """
    model, rows = meta_model(config), lora.token_rows.keys()
    embeddings, head = (name.removesuffix(".weight") for name in (config.embeddings, HEAD))
    saved = {name.removesuffix(".weight") for name in saved_weights(model, lora)}
    changed = {embeddings, head} & (adapted_layers(model, lora) | saved)
    if changed & rows or (config.tie_embeddings and embeddings in rows and changed):
        problem = f"the rows of new tokens cannot be trained beside an adapter on {min(changed)}"
        advice = "put both the embeddings and lm_head in modules_to_save instead"
        raise InputError(f"{problem}; {advice}")
    tied = config.tie_embeddings and not changed and head not in rows
    return replace(config, vocab_size=vocab_size, tie_embeddings=tied)


def config_with_adapter(adapter: SavedAdapter | None, config: ModelConfig) -> ModelConfig:
    """Return the config under an adapter, which must fit. PEFT saves resized embeddings whole."""
    if adapter is None:
        return config
    shapes, names = adapter.tensors.shapes, (config.embeddings, HEAD)
    trained = {token for ids in adapter.settings.token_rows.values() for token in ids}
    extended = config.vocab_size + sum(token >= config.vocab_size for token in trained)
    vocab_size = next((shapes[name][0] for name in names if name in shapes), extended)
    with placed(adapter.path):
        if max(trained, default=0) >= vocab_size:
            raise InputError(f"it trains token {max(trained):,}, which its base does not have")
        labels = _labels(adapter, config)
        sentence = None if labels else adapter.sentence or config.sentence
        sentence = sentence or (SentenceConfig("lasttoken") if adapter.embeds else None)
        config = replace(config, labels=labels, sentence=sentence)
        config = resized_config(config, adapter.settings, vocab_size)
        params = attach(model := meta_model(config), adapter.settings)
        _check_targets(adapter, model)
    expected = {name: param.stored_shape for name, param in params.items()}
    expected |= {name: (vocab_size, config.hidden_size) for name in names if name in shapes}
    check_shapes(shapes, expected, adapter.path)
    return config


def _labels(adapter: SavedAdapter, base: ModelConfig) -> Labels | None:
    if base.score not in adapter.tensors.infos:
        return None if adapter.embeds else base.labels
    count = adapter.tensors.shapes[base.score][0]
    if base.labels and len(base.labels.names) == count and not adapter.notes.get("id2label"):
        return base.labels
    return Labels.from_config(adapter.notes, count)


def _check_targets(adapter: SavedAdapter, model: Layer) -> None:
    """Check the adapter's layers against target_modules, which detects a base of another depth."""
    layers = dict.fromkeys(linear_layers(model), True) | dict.fromkeys(table_layers(model), False)
    selected = tuple(path for path, is_linear in layers.items() if adapter.selects(path, is_linear))
    expected = adapted_layers(model, replace(adapter.settings, targets=selected))
    if missing := expected - set(adapter.settings.targets):
        raise InputError(f"it has no weights for {min(missing)}; is it for this base model?")
    if unselected := set(adapter.settings.targets) - expected:
        raise InputError(f"it has weights for {min(unselected)}, which target_modules leaves out")


def frozen_embeddings(adapter: SavedAdapter, config: ModelConfig) -> list[str]:
    """Return the embedding and LM head weights that an adapter stores but did not train."""
    saved = saved_weights(meta_model(config), adapter.settings)
    names = [config.embeddings, *[HEAD] * config.has_lm_head]
    return [x for x in names if x in adapter.tensors.infos and x not in saved]


def with_saved_embeddings(adapter: SavedAdapter, base: Weights, config: ModelConfig) -> Weights:
    rows = {
        f"{table}.weight": Rows(np.array(ids), adapter.tensors.read(table + TOKEN_ROWS))
        for table, ids in adapter.settings.token_rows.items()
    }
    replacements = dict.fromkeys(frozen_embeddings(adapter, config), adapter.tensors)
    base = joined(base, adapter.projections)
    needed = (x for x in stored_shapes(config) if x != HEAD and x not in adapter.tensors.infos)
    if missing := next((name for name in needed if name not in base.infos), None):
        raise InputError(f"neither it nor its base has the weight {missing}", adapter.path)
    return PatchedWeights(base, config, rows, replacements)


class PatchedWeights(Weights):
    """Base weights resized to `config`, with whole `replacements` and then `rows` applied."""

    def __init__(
        self,
        base: Weights,
        config: ModelConfig,
        rows: Mapping[str, Rows],
        replacements: Mapping[str, Weights],
    ):
        self.base, self.new_rows, self.replacements = base, rows, replacements
        self.origins = {config.embeddings: config.embeddings}
        if config.has_own_head:
            self.origins[HEAD] = HEAD if HEAD in base.infos else config.embeddings
        shape = (config.vocab_size, config.hidden_size)
        tables = {name: TensorInfo(shape, base.infos[x].dtype) for name, x in self.origins.items()}
        self.infos = {**base.infos, **tables}
        self.score, dtype = config.score, tables[config.embeddings].dtype
        if config.labels:
            self.infos.pop(HEAD, None)
            head = {k: x for k, x in stored_shapes(config).items() if k not in self.infos}
            self.infos |= {name: TensorInfo(shape, dtype) for name, shape in head.items()}

    def _new_weight(self, name: str) -> HostArray:
        """Return a new head's weight. Its last layer starts at zero, and so favours no label."""
        shape = self.infos[name].shape
        if name == self.score or name.endswith(".bias"):
            return np.zeros(shape, np.float32)
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        return INITIALIZER_RANGE * make_rng(0, Purpose.WEIGHTS).standard_normal(shape, np.float32)

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        if name not in self.origins:
            is_new = name not in self.base.infos
            return (
                self._new_weight(name)[start:stop] if is_new else self.base.rows(name, start, stop)
            )
        origin = name if name in self.replacements else self.origins[name]
        source = self.replacements.get(origin, self.base)
        if source.infos[origin] == self.infos[name] and name not in self.new_rows:
            return source.rows(origin, start, stop)
        height, width = source.infos[origin].shape
        values = np.zeros((stop - start, width), np.float32)
        existing = source.rows(origin, min(start, height), min(stop, height))
        values[: max(height - start, 0)] = existing
        if name in self.new_rows:
            ids, rows = self.new_rows[name]
            in_range = (start <= ids) & (ids < stop)
            values[ids[in_range] - start] = rows[in_range]
        return values
