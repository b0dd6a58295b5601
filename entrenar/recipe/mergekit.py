"""Reading mergekit's YAML configurations."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from engine.data.chat.builtin_templates import BUILTIN_TEMPLATES
from engine.data.chat.template import ChatTemplate
from engine.errors import InputError
from engine.events import warn
from engine.formats.huggingface import ModelFiles, locate
from engine.formats.peft import SavedAdapter
from engine.formats.tokenizer import SavedTemplate
from engine.graph import dtypes
from engine.merge.compatibility import require_equal
from engine.merge.methods import METHODS
from engine.merge.plan import MergePlan, Slice, Source, check_count
from engine.merge.writing import Merge
from engine.models.pretrained import PretrainedModel
from entrenar.recipe.mergekit_parameters import PARAMETERS, ParameterReader
from entrenar.recipe.yaml_entry import Entry

KEYS = (
    *("merge_method", "base_model", "models", "slices", "parameters", "dtype", "out_dtype"),
    *("tokenizer_source", "tokenizer", "chat_template"),
)
IGNORED = ("name", *PARAMETERS)  # by mergekit, among those keys
DTYPES = {dtype.name: dtype for dtype in dtypes.NAMES}


class MergekitFile:
    """A mergekit configuration, from which a `Merge` is made."""

    def __init__(self, file: Path):
        self.root = Entry.read(file).section((*KEYS, *IGNORED))
        self.name = self.root["merge_method"].choice(METHODS)
        self.method = METHODS[self.name]
        self._opened: dict[tuple[str, ...], PretrainedModel] = {}
        self.parameters = ParameterReader(self.name)
        for name in self.parameters.taken:
            if self.root[name]:
                raise self.root[name].error(f"{name} is a parameter; move it under parameters")
        self.parameters.ignore(self.root, IGNORED)

    def merge(self) -> Merge:
        root = self.root
        if bool(root["models"]) == bool(root["slices"]):
            raise root["slices"].error("give either models or slices")
        listed = root["slices"]
        slices = [self._slice(x) for x in listed.items()] if listed else [self._whole()]
        if not any(part.layers for part in slices):
            raise root["slices"].error("the slices hold no layer")
        parameters = self.parameters.read(root["parameters"], shared=True)
        layout = MergePlan(self.name, slices, parameters, self._base())
        named = [DTYPES[root[key].choice(DTYPES)] for key in ("out_dtype", "dtype") if root[key]]
        dtype = named[0] if named else None
        merge = Merge(layout, dtype, 0, self._tokenizer_source(layout), self._template(layout))
        with root["parameters"].blamed():
            names = {x for b in merge.blends for x in (b.name, *(name for _, name in b.tensors))}
        self.parameters.check_filters(names)
        return merge

    def _base(self) -> PretrainedModel | None:
        """Return the base_model of the whole merge, or the one that every slice names."""
        if self.root["base_model"] or not self.root["slices"]:
            return self._model(self.root["base_model"]) if self.root["base_model"] else None
        named = [entry["base_model"] for entry in self.root["slices"].items()]
        bases = {self._model(entry) if entry else None for entry in named}
        return bases.pop() if len(bases) == 1 else None

    def _whole(self) -> Slice:
        sources = []
        for entry in self.root["models"].items():
            sources.append(self._source(entry))
            if entry["layer_range"].value not in (None, [0, sources[-1].model.config.num_layers]):
                raise entry["layer_range"].error("models are merged whole; for a part, use slices")
        base = self._base()
        if base and base not in [source.model for source in sources]:
            sources.append(Source(base, {}))
        first, *others = sources = self._arranged(sources, base, self.root["models"])
        for other in others:
            require_equal("number of layers", first.model, other.model, "num_layers")
        return Slice(sources, first.model.config.num_layers, {})

    def _slice(self, entry: Entry) -> Slice:
        entry.section(("sources", "base_model", "parameters", "residual_weight"))
        self.parameters.ignore(entry, ["residual_weight"])
        sources, lengths = [], set()
        for item in entry["sources"].items():
            source = self._source(item)
            layers = source.model.config.num_layers
            match item["layer_range"].value:
                case [int(start), int(stop)] if 0 <= start <= stop <= layers:
                    sources.append(source._replace(first_layer=start))
                    lengths.add(stop - start)
                case _:
                    raise item["layer_range"].expected(f"[first, end] within its {layers} layers")
        if len(lengths) > 1:
            raise entry.error("the sources of a slice must have as many layers as each other")
        named = entry["base_model"] or self.root["base_model"]
        sources = self._arranged(sources, self._model(named) if named else None, entry["sources"])
        return Slice(sources, lengths.pop(), self.parameters.read(entry["parameters"], shared=True))

    def _source(self, entry: Entry) -> Source:
        entry.section(("model", "layer_range", "parameters"))
        return Source(self._model(entry["model"]), self.parameters.read(entry["parameters"], False))

    def _arranged(
        self, sources: list[Source], base: PretrainedModel | None, at: Entry
    ) -> list[Source]:
        """Return the sources with the base first."""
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
                warn(str(at.error("the base_model's own parameters have no effect")))
        with at.blamed():
            check_count(self.name, len(sources) - self.method.has_base)
        return sources

    def _model(self, entry: Entry) -> PretrainedModel:
        """Open `model@revision+adapter`. A folder is relative to here or else to the file."""
        text = _reference(entry)
        model, _, adapter = (text, "", "") if self._folder(text) else text.partition("+")
        model, _, revision = (model, "", "") if self._folder(model) else model.partition("@")
        key = (self._located(model), revision, adapter and self._located(adapter))
        if key not in self._opened:
            with entry.blamed():
                opened = PretrainedModel.open(key[0], revision=revision or None)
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

    def _tokenizer_source(self, layout: MergePlan) -> PretrainedModel | None:
        """Return the model whose tokenizer is kept. All are equal, so any is their union."""
        entry = self.root["tokenizer_source"]
        if self.root["tokenizer"]:
            if entry:
                raise entry.error("give either tokenizer or tokenizer_source")
            entry = self.root["tokenizer"].section(("source",))["source"]
        if not entry or entry.value == "union":
            return None
        if entry.value == "base":
            base = self.root["base_model"]
            return self._model(base) if base else layout.models[0]
        return self._model(entry)

    def _template(self, layout: MergePlan) -> SavedTemplate | None:
        if not (entry := self.root["chat_template"]):
            return None
        if entry.value == "auto":
            found = [x.tokenizer.template for x in layout.models if x.tokenizer.template]
            sources = [template.source for template in found]
            return max(found, key=lambda template: sources.count(template.source), default=None)
        if entry.text() in BUILTIN_TEMPLATES:
            return BUILTIN_TEMPLATES[entry.value]
        if "{" not in entry.value:
            raise entry.expected(f"auto, {', '.join(BUILTIN_TEMPLATES)}, or a template in Jinja")
        with entry.blamed():
            ChatTemplate(entry.value, {}, None)
        return SavedTemplate(entry.text(), self.root.file)


def _reference(entry: Entry) -> str:
    """Return a model's name, which mergekit also writes as {model: {path, revision}, lora}."""
    if not isinstance(entry.value, dict):
        return entry.text()
    if "path" in entry.value:
        parts = entry.section(("path", "revision"))
        return "@".join(x.text() for x in (parts["path"], parts["revision"]) if x)
    parts = entry.section(("model", "lora"))
    return _reference(parts["model"]) + (f"+{_reference(parts['lora'])}" if parts["lora"] else "")
