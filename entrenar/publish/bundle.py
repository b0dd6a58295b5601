"""The files to upload: only a model's own, and without the local paths that they name."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.events import info, warn
from engine.formats import huggingface, ollama, peft
from engine.formats.files import contents, read_json, write_json
from engine.formats.gguf.container import GgufFile
from engine.formats.hub import HubRepo
from engine.formats.hub_upload import is_repo_id
from engine.formats.huggingface import ModelFiles
from engine.formats.lineage import Lineage
from engine.formats.model_card import PIPELINES
from engine.formats.peft import SavedAdapter
from engine.formats.text import read_text
from engine.models.families import read_config
from engine.models.gguf.model import BASE, is_adapter
from engine.models.saving import is_model_file

OF_ONE = ("adapter", "quantized")  # relations that a base of the caller's keeps
LICENSES = re.compile(r"(LICEN[CS]E|NOTICE)(\.txt|\.md)?")
IN_MODELFILE = re.compile(r"""(?im)^([ \t]*(?:FROM|ADAPTER)[ \t]+"?)(?:[/~]|\.\./).*/""")
# The keys in which transformers, PEFT and llama.cpp leave the paths of their inputs.
PATH_KEY = re.compile(r".*(name_or_path|_file|_dir|\.file|\.dataset|\.name)")
LOCAL_PATH = re.compile(r"[/~]|\.\.?/")
PATHLESS_JSON = (*huggingface.VOCABULARY_FILES, huggingface.WEIGHTS_INDEX, "modules.json")


@dataclass
class Bundle:
    """The files of one commit by their names in the repository, and what its card says of them."""

    scratch: Path  # for the files that are rewritten
    base: str | None  # a Hub id that the caller gives for a base model
    files: dict[str, Path] = field(default_factory=dict)
    lineage: Lineage = field(default_factory=Lineage)
    library: str = "gguf"
    pipeline: str = PIPELINES["CAUSAL_LM"]
    local_base: Path | None = None  # of an adapter
    gguf_adapters: list[str] = field(default_factory=list)
    card: Path | None = None  # that the folder has

    def add(self, paths: Sequence[Path]) -> None:
        """Add GGUF files, folders of them, and at most one adapter or model."""
        configs = peft.CONFIG, huggingface.CONFIG
        folders = [path for path in paths if any((path / x).exists() for x in configs)]
        if folders[1:]:
            raise InputError("a repository holds only one adapter or model", folders[1])
        for path in (x for x in paths if x not in folders):
            if not (found := sorted(path.glob("*.gguf")) if path.is_dir() else [path]):
                raise InputError("it is no run, adapter or model, and has no GGUF file", path)
            for file in found:
                self._add_gguf(file)
        for folder in folders:
            self._add_folder(folder)
        if self.base:
            relation = self.lineage.base_model_relation
            self.lineage = Lineage((self.base,), relation if relation in OF_ONE else "finetune")

    def _add_folder(self, folder: Path) -> None:
        listed = contents(folder)
        chosen = [x for x in listed if x.name in peft.ADAPTER_FILES or is_model_file(x)]
        chosen += [x for x in listed if LICENSES.fullmatch(x.name) and x.is_file()]
        if others := [x.name for x in listed if x not in (*chosen, *self.files.values())]:
            info(f"not uploaded, as they are no model's files: {', '.join(others)}")
        for file in _files_within(chosen):
            self.files[name := file.relative_to(folder).as_posix()] = file
            if file.suffix == ".json" and file.name not in PATHLESS_JSON:
                self._rewrite(name, _without_paths(read_json(file)))
        self.card, files = self.files.pop(peft.CARD, None), ModelFiles.open(str(folder))
        if peft.CONFIG in self.files and (adapter := SavedAdapter.find(files)):
            self._describe_adapter(adapter)
        else:
            self._describe_model(files)

    def _describe_model(self, files: ModelFiles) -> None:
        config = read_config(files)
        files.weights(quantized=True)  # which must be whole
        self.lineage, self.library = Lineage.of(files), "transformers"
        self.pipeline = PIPELINES["SEQ_CLS" if config.labels else "CAUSAL_LM"]
        if config.sentence:
            self.library, self.pipeline = "sentence-transformers", PIPELINES["FEATURE_EXTRACTION"]

    def _describe_adapter(self, adapter: SavedAdapter) -> None:
        """Name the base by its Hub id alone, where the adapter names a folder."""
        config, notes, named = read_json(self.files[peft.CONFIG]), adapter.notes, adapter.base or ""
        is_local = not (adapter.revision or _is_on_hub(named))
        if not (base := self.base or (None if is_local else named)):
            warn("the adapter's base is a folder here, so none is named; ‹base› gives its Hub id")
        if notes.get("labelled_base"):
            warn("it loads by the lines in its card; for `pipeline`, push its merged model instead")
        revision = adapter.revision if base == named else None
        self._rewrite(peft.CONFIG, config | {"base_model_name_or_path": base, "revision": revision})
        dropped = ["base", "revision", "labelled_base"]
        if base not in (None, named):  # whose commit would not match the digest of a folder
            dropped.append("base_fingerprint")
        if notes:
            self._rewrite(peft.METADATA, {key: x for key, x in notes.items() if key not in dropped})
        self.local_base = Path(named) if is_local and named else None
        self.lineage = Lineage((base,) if base else (), "adapter")
        self.library = "sentence-transformers" if adapter.sentence else "peft"
        self.pipeline = PIPELINES.get(str(config.get("task_type")), self.pipeline)

    def _rewrite(self, name: str, content: dict[str, Any]) -> None:
        if content != read_json(self.files[name]):
            self.files[name] = self.scratch / name.replace("/", "-")
            write_json(self.files[name], content)

    def _add_gguf(self, path: Path) -> None:
        file, name = GgufFile(path), path.name.removesuffix(".gguf") + ".gguf"
        if self.files.setdefault(name, path) != path:
            raise InputError(f"two of the files are named {name}", path)
        if (modelfile := ollama.path_beside(path)).is_file():
            self.files[modelfile.name] = copy = self.scratch / modelfile.name
            copy.write_text(IN_MODELFILE.sub(r"\1./", read_text(modelfile)), encoding="utf-8")
        renamed = {x: Path(x).name for key, x in file.metadata.items() if _is_path(key, x)}
        lineage, base = Lineage.of_gguf(file.metadata), str(file.metadata.get(BASE, ""))
        if is_adapter(file):
            lineage = Lineage((base,) if is_repo_id(base) else (), "adapter")
            renamed |= {base: self.base} if self.base and base in renamed else {}
            self.gguf_adapters.append(name)
        self.lineage = self.lineage if self.lineage.base_model else lineage
        if any(key.endswith(".pooling_type") for key in file.metadata):
            self.pipeline = PIPELINES["FEATURE_EXTRACTION"]
        if renamed:
            self.files[name] = self.scratch / name
            file.copy_to(self.files[name], renamed)


def _is_on_hub(name: str) -> bool:
    """Return whether a name is a model's on the Hub, and not a relative path."""
    if not is_repo_id(name) or Path(name).exists():
        return False
    try:
        HubRepo.open(name, "model", None)
    except InputError:
        return False
    return True


def _files_within(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        yield from _files_within(contents(path)) if path.is_dir() else [path]


def _is_path(key: str, value: Any) -> bool:
    return bool(isinstance(value, str) and PATH_KEY.fullmatch(key) and LOCAL_PATH.match(value))


def _without_paths(section: dict[str, Any]) -> dict[str, Any]:
    kept = {key: x for key, x in section.items() if not _is_path(key, x)}
    return {key: _without_paths(x) if isinstance(x, dict) else x for key, x in kept.items()}
