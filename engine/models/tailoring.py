"""What an adapter changes about its base: its head, the tables' size and tie, and some rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from engine.data.labels import Labels
from engine.errors import InputError, placed
from engine.formats.peft import SavedAdapter
from engine.formats.weights import Form, Weights, check_shapes
from engine.graph.dtypes import HostArray
from engine.models.config import HEAD, DecoderConfig
from engine.models.loading import skeleton
from engine.nn.adapting import adapted_layers, attach, linear_layers, saved_weights
from engine.nn.component import Component
from engine.nn.layers import SCORE
from engine.nn.lora import TOKEN_ROWS, LoraSettings
from engine.nn.tables import tables


class Rows(NamedTuple):
    ids: HostArray
    values: HostArray


def tailored(config: DecoderConfig, settings: LoraSettings, vocabulary: int) -> DecoderConfig:
    """As in PEFT, an adapter on one of two tied tables leaves the other as it was.

    Only rows that are trained stay shared.
    """
    model, rows = skeleton(config), settings.token_rows.keys()
    embeddings, head = (name.removesuffix(".weight") for name in (config.embeddings, HEAD))
    saved = {name.removesuffix(".weight") for name in saved_weights(model, settings)}
    changed = {embeddings, head} & (adapted_layers(model, settings) | saved)
    if changed & rows or (config.tied and embeddings in rows and changed):
        raise InputError(
            f"the rows of new tokens cannot be trained beside an adapter on {min(changed)}; "
            "put both the embeddings and lm_head in modules_to_save instead"
        )
    tied = config.tied and not changed and head not in rows
    return replace(config, vocabulary=vocabulary, tied=tied)


def config_under(adapter: SavedAdapter, config: DecoderConfig) -> DecoderConfig:
    """Provided that the adapter fits. PEFT saves whole tables where it has resized them."""
    shapes, wholes = adapter.tensors.shapes, (config.embeddings, HEAD)
    trained = {token for ids in adapter.settings.token_rows.values() for token in ids}
    grown = config.vocabulary + sum(token >= config.vocabulary for token in trained)
    vocabulary = next((shapes[name][0] for name in wholes if name in shapes), grown)
    with placed(adapter.path):
        if max(trained, default=0) >= vocabulary:
            raise InputError(f"it trains token {max(trained):,}, which its base does not have")
        config = tailored(
            replace(config, labels=_labels(adapter, config)), adapter.settings, vocabulary
        )
        slots = attach(model := skeleton(config), adapter.settings)
        _require_selected(adapter, model)
    expected = {name: slot.stored_shape for name, slot in slots.items()}
    expected |= {name: (vocabulary, config.width) for name in wholes if name in shapes}
    check_shapes(shapes, expected, adapter.path)
    return config


def _labels(adapter: SavedAdapter, base: DecoderConfig) -> Labels | None:
    if SCORE not in adapter.tensors.forms:
        return base.labels
    count = adapter.tensors.shapes[SCORE][0]
    if base.labels and len(base.labels.names) == count and not adapter.notes.get("id2label"):
        return base.labels
    return Labels.from_config(adapter.notes, count)


def _require_selected(adapter: SavedAdapter, model: Component) -> None:
    """Otherwise it is for a base of another depth, and PEFT would compute something else."""
    layers = dict.fromkeys(linear_layers(model), True) | dict.fromkeys(tables(model), False)
    selected = tuple(path for path, is_linear in layers.items() if adapter.selects(path, is_linear))
    expected = adapted_layers(model, replace(adapter.settings, targets=selected))
    if missing := expected - set(adapter.settings.targets):
        raise InputError(f"it has no weights for {min(missing)}; is it for this base model?")
    if unselected := set(adapter.settings.targets) - expected:
        raise InputError(f"it has weights for {min(unselected)}, which target_modules leaves out")


def frozen_tables(adapter: SavedAdapter, config: DecoderConfig) -> list[str]:
    """Those that an adapter holds although it did not train them."""
    saved = saved_weights(skeleton(config), adapter.settings)
    wholes = [config.embeddings, *[HEAD] * (not config.labels)]
    return [x for x in wholes if x in adapter.tensors.forms and x not in saved]


def with_tables_of(adapter: SavedAdapter, base: Weights, config: DecoderConfig) -> Weights:
    rows = {
        f"{table}.weight": Rows(np.array(ids), adapter.tensors.read(table + TOKEN_ROWS))
        for table, ids in adapter.settings.token_rows.items()
    }
    wholes = dict.fromkeys(frozen_tables(adapter, config), adapter.tensors)
    return Tailored(base, config, rows, wholes)


class Tailored(Weights):
    """`base` with the tables that `config` has: `wholes` in place of its own, and then `rows`."""

    def __init__(
        self,
        base: Weights,
        config: DecoderConfig,
        rows: Mapping[str, Rows],
        wholes: Mapping[str, Weights],
    ):
        self.base, self.replaced, self.wholes = base, rows, wholes
        self.origins = {config.embeddings: config.embeddings}
        if config.has_own_head:
            self.origins[HEAD] = HEAD if HEAD in base.forms else config.embeddings
        shape = (config.vocabulary, config.width)
        tables = {name: Form(shape, base.forms[x].dtype) for name, x in self.origins.items()}
        self.forms = {**base.forms, **tables}
        if config.labels:
            self.forms.pop(HEAD, None)
            outputs = (len(config.labels.names), config.width)
            self.forms[SCORE] = Form(outputs, tables[config.embeddings].dtype)

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        if name == SCORE and name not in self.base.forms:  # a new head starts undecided
            return np.zeros((stop - start, self.forms[name].shape[1]), np.float32)
        if name not in self.origins:
            return self.base.rows(name, start, stop)
        origin = name if name in self.wholes else self.origins[name]
        source = self.wholes.get(origin, self.base)
        if source.forms[origin] == self.forms[name] and name not in self.replaced:
            return source.rows(origin, start, stop)
        height, width = source.forms[origin].shape
        values = np.zeros((stop - start, width), np.float32)
        values[: max(height - start, 0)] = source.rows(
            origin, min(start, height), min(stop, height)
        )
        if name in self.replaced:
            ids, rows = self.replaced[name]
            within = (start <= ids) & (ids < stop)
            values[ids[within] - start] = rows[within]
        return values
