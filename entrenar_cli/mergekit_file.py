"""mergekit's YAML configurations."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from engine.data.template import ChatTemplate
from engine.errors import InputError
from engine.formats.huggingface import ModelFiles, locate
from engine.formats.peft import SavedAdapter
from engine.formats.tokenizer import SavedTemplate
from engine.graph import dtypes
from engine.merge.compatibility import require_equal
from engine.merge.layout import Layout, Parameters, Rule, Slice, Source, check_count
from engine.merge.methods import LARGEST, METHODS, SWITCHES
from engine.merge.writing import Merge
from engine.models.checkpoint import Checkpoint
from entrenar_cli.terminal import Terminal
from entrenar_cli.yaml_entry import Entry

KEYS = (
    *("merge_method", "base_model", "models", "slices", "parameters", "dtype", "out_dtype"),
    *("tokenizer_source", "tokenizer", "chat_template"),
)
ONLY_FOR_MEMORY = "int8_mask"  # in most configurations, and with no bearing on the result
DTYPES = {dtype.name: dtype for dtype in dtypes.NAMES}


class MergekitFile:
    def __init__(self, file: Path, terminal: Terminal):
        self.root, self.terminal = Entry.read(file).section(KEYS), terminal
        self.name = self.root["merge_method"].choice(METHODS)
        self.method = METHODS[self.name]
        self._opened: dict[tuple[str, ...], Checkpoint] = {}
        self._filters: dict[str, Entry] = {}

    def merge(self) -> Merge:
        root = self.root
        if bool(root["models"]) == bool(root["slices"]):
            raise root["slices"].error("give either models or slices")
        slices = (
            [self._slice(x) for x in root["slices"].items()] if root["slices"] else [self._whole()]
        )
        if not any(part.layers for part in slices):
            raise root["slices"].error("the slices hold no layer")
        layout = Layout(self.name, slices, self._parameters(root["parameters"], shared=True))
        named = [DTYPES[root[key].choice(DTYPES)] for key in ("out_dtype", "dtype") if root[key]]
        dtype = named[0] if named else None
        merge = Merge(layout, dtype, 0, self._speaker(layout), self._template(layout))
        with root["parameters"].blamed():
            names = [x for b in merge.blends for x in (b.name, *(name for _, name in b.tensors))]
        for text, entry in self._filters.items():
            if not any(text in name for name in names):
                self.terminal.warn(str(entry.error(f"the filter '{text}' matches no tensor")))
        return merge

    def _whole(self) -> Slice:
        entries = [x.section(("model", "parameters")) for x in self.root["models"].items()]
        sources = [self._source(entry) for entry in entries]
        base = self._model(self.root["base_model"]) if self.root["base_model"] else None
        if base and base not in [source.model for source in sources]:
            sources.append(Source(base, {}))
        first, *others = sources = self._arranged(sources, base, self.root["models"])
        for other in others:
            require_equal("number of layers", first.model, other.model, "layers")
        return Slice(sources, first.model.config.layers, {})

    def _slice(self, entry: Entry) -> Slice:
        entry.section(("sources", "base_model", "parameters"))
        sources, lengths = [], set()
        for item in entry["sources"].items():
            source = self._source(item.section(("model", "layer_range", "parameters")))
            match item["layer_range"].value:
                case [int(start), int(stop)] if 0 <= start <= stop <= source.model.config.layers:
                    sources.append(source._replace(first_layer=start))
                    lengths.add(stop - start)
                case _:
                    layers = source.model.config.layers
                    raise item["layer_range"].expected(f"[first, end] within its {layers} layers")
        if len(lengths) > 1:
            raise entry.error("the sources of a slice must have as many layers as each other")
        named = entry["base_model"] or self.root["base_model"]
        sources = self._arranged(sources, self._model(named) if named else None, entry["sources"])
        return Slice(sources, lengths.pop(), self._parameters(entry["parameters"], shared=True))

    def _source(self, entry: Entry) -> Source:
        return Source(self._model(entry["model"]), self._parameters(entry["parameters"], False))

    def _arranged(self, sources: list[Source], base: Checkpoint | None, at: Entry) -> list[Source]:
        """With the base first."""
        models = [source.model for source in sources]
        if twice := [model for model, count in Counter(models).items() if count > 1]:
            raise at.error(f"{twice[0].name} is listed twice")
        sources = sorted(sources, key=lambda source: source.model is not base)
        if self.method.has_base:
            if base is None:
                raise self.root["merge_method"].error(f"{self.name} needs a base_model")
            if base not in models:
                raise at.error(f"the base_model {base.name} must be among these")
            if sources[0].parameters:
                self.terminal.warn(str(at.error("the base_model's own parameters have no effect")))
        with at.blamed():
            check_count(self.name, len(sources) - self.method.has_base)
        return sources

    def _model(self, entry: Entry) -> Checkpoint:
        """`model@revision+adapter`. A folder is sought from here, as mergekit does, or the file."""
        text = _reference(entry)
        model, _, adapter = (text, "", "") if self._folder(text) else text.partition("+")
        model, _, revision = (model, "", "") if self._folder(model) else model.partition("@")
        key = (self._located(model), revision, adapter and self._located(adapter))
        if key not in self._opened:
            with entry.blamed():
                opened = Checkpoint.open(key[0], revision=revision or None)
                if revision and not opened.base.revision:
                    raise InputError("only a model on the Hub has a revision")
                if adapter:
                    saved = SavedAdapter.find(ModelFiles.open(key[2]))
                    if opened.adapter or saved is None:
                        raise InputError("expected a whole model before the + and an adapter after")
                    opened = replace(opened, adapter=saved)
            self._opened[key] = replace(opened, name=text)
        return self._opened[key]

    def _folder(self, name: str) -> Path | None:
        places = (start / os.path.expanduser(name) for start in (Path(), self.root.file.parent))
        return next((place for place in places if os.path.exists(place)), None)

    def _located(self, name: str) -> str:
        return locate(str(self._folder(name) or name), Path.cwd())

    def _parameters(self, entry: Entry, shared: bool) -> Parameters:
        if not entry:
            return {}
        known = [*self.method.own, *(self.method.shared if shared else ())]
        if not isinstance(entry.value, dict):
            raise entry.expected("a mapping")
        for name in [x for x in entry.value if x not in (*known, ONLY_FOR_MEMORY)]:
            if name in self.method.shared:
                raise entry[name].error(f"{name} cannot be set for one model; move it to the top")
            takes = ", ".join([*self.method.own, *self.method.shared])
            raise entry[name].error(f"{self.name} has no parameter '{name}'; it takes {takes}")
        return {name: list(self._rules(name, entry[name])) for name in known if entry[name]}

    def _rules(self, name: str, entry: Entry) -> Iterator[Rule]:
        items = entry.items() if isinstance(entry.value, list) else [entry]
        if not isinstance(items[0].value, dict):
            yield Rule(_values(name, entry))
            return
        for item in items:
            named = item.section(("filter", "value"))["filter"]
            text = named.text() if named and named.value != "*" else ""
            self._filters[text] = named
            yield Rule(_values(name, item["value"]), text)

    def _speaker(self, layout: Layout) -> Checkpoint | None:
        """Vocabularies must be equal, so their union is any of them."""
        entry = self.root["tokenizer_source"]
        if self.root["tokenizer"]:
            if entry:
                raise entry.error("give either tokenizer or tokenizer_source")
            entry = self.root["tokenizer"].section(("source",))["source"]
        if not entry or entry.value == "union":
            return None
        if entry.value == "base":
            return (
                self._model(self.root["base_model"])
                if self.root["base_model"]
                else layout.models[0]
            )
        return self._model(entry)

    def _template(self, layout: Layout) -> SavedTemplate | None:
        if not (entry := self.root["chat_template"]):
            return None
        if entry.value == "auto":
            found = [x.tokenizer.template for x in layout.models if x.tokenizer.template]
            sources = [template.source for template in found]
            return max(found, key=lambda template: sources.count(template.source), default=None)
        if "{" not in entry.text():
            raise entry.expected("auto, or a template in Jinja")
        with entry.blamed():
            ChatTemplate(entry.value, {}, None)
        return SavedTemplate(entry.text(), self.root.file)


def _reference(entry: Entry) -> str:
    """A model as text, which mergekit also writes as {model: {path, revision}, lora}."""
    if not isinstance(entry.value, dict):
        return entry.text()
    if "path" in entry.value:
        parts = entry.section(("path", "revision"))
        return "@".join(x.text() for x in (parts["path"], parts["revision"]) if x)
    parts = entry.section(("model", "lora"))
    return _reference(parts["model"]) + (f"+{_reference(parts['lora'])}" if parts["lora"] else "")


def _values(name: str, entry: Entry) -> list[float]:
    if name in SWITCHES:
        if entry.value not in (False, True):
            raise entry.expected("true or false")
        return [float(entry.value)]
    items = entry.items() if isinstance(entry.value, list) else [entry]
    for item in items:
        if type(item.value) not in (int, float) or not abs(item.value) < LARGEST:
            raise item.expected("a number")
        if name == "density" and not 0 <= item.value <= 1:
            raise item.expected("from 0 to 1")
    return [float(item.value) for item in items]
