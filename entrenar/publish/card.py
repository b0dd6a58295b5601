"""The model card of an upload, with the metadata that the Hub reads."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import InputError
from engine.events import warn
from engine.formats.hub import HubRepo
from engine.formats.hub_upload import is_repo_id
from engine.formats.lineage import HUB_URL
from engine.formats.model_card import FOLDER, ITS_FOLDER
from engine.formats.peft import CARD
from engine.formats.text import read_text
from entrenar.publish.bundle import Bundle
from entrenar.publish.runs import FinishedRun
from entrenar.recipe import yaml_text
from entrenar.run.markdown_summary import markdown_table
from entrenar.text import figure, one_line

FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*\r?$\n?", re.DOTALL | re.MULTILINE)
LICENSE_KEYS = ("license", "license_name", "license_link")
LOADING = {  # for each library: its import, and the call that loads a repository
    "transformers": ("from transformers import pipeline", 'pipeline("{task}", "{repo}")'),
    "peft": ("from peft import AutoPeftModel", 'AutoPeftModel.from_pretrained("{repo}")'),
    "sentence-transformers": (
        "from sentence_transformers import SentenceTransformer",
        'SentenceTransformer("{repo}")',
    ),
}


class ModelCard(NamedTuple):
    """What a card is made of. A card that the folder has is kept, and this is added to it."""

    bundle: Bundle
    repo: str
    license: str | None  # in place of the base's
    run: FinishedRun | None
    scores: Mapping[str, float]
    earlier_files: Sequence[str] = ()  # that the repository has

    def text(self) -> str:
        own, body = _parsed(self.bundle.card) if self.bundle.card else ({}, "")
        if "license" not in (metadata := self._metadata(own)):
            warn("the card has no licence, as none is known of its base; ‹license› sets one")
        parts = [self._without_folders(body) or self._introduction(), self._usage_of_gguf()]
        sections = "\n\n".join(filter(None, (*parts, self._evaluation())))
        return f"---\n{yaml_text.dump(metadata)}---\n\n{sections}\n"

    @property
    def _gguf_names(self) -> list[str]:
        return sorted({x for x in (*self.earlier_files, *self.bundle.files) if x.endswith(".gguf")})

    def _metadata(self, own: dict[str, Any]) -> dict[str, Any]:
        bundle, (bases, relation) = self.bundle, self.bundle.lineage
        metadata: dict[str, Any] = {"library_name": bundle.library, "pipeline_tag": bundle.pipeline}
        if not self.license and "license" not in own:
            earlier = _license_on_hub(self.repo) if CARD in self.earlier_files else {}
            metadata |= earlier or _license_of_bases(bundle)
        metadata |= {"datasets": names} if (names := self._hub_sources("train")) else {}
        metadata |= {key: x for key, x in own.items() if not (self.license and key in LICENSE_KEYS)}
        metadata |= {"license": self.license} if self.license else {}
        if bases:
            metadata["base_model"] = list(bases) if bases[1:] else bases[0]
            metadata |= {"base_model_relation": relation} if relation else {}
        elif bundle.local_base or not all(map(is_repo_id, _listed(own.get("base_model")))):
            metadata.pop("base_model", None)  # the Hub rejects one that is not its own
        tags = [x for x in _listed(own.get("tags")) if not x.startswith("base_model:")]  # PEFT's
        tags += ["gguf"] * bool(self._gguf_names)
        metadata["tags"] = list(dict.fromkeys([*tags, "entrenar"]))
        return metadata | ({"model-index": self._model_index()} if self.scores else {})

    def _hub_sources(self, role: str) -> list[str]:
        recipe = self.run.recipe if self.run else None
        role = "train" if recipe and recipe.data.splits_train else role
        sources = recipe.data.sources(role).values() if recipe else ()
        return list(dict.fromkeys(source.hub for source in sources if source.hub))

    def _model_index(self) -> list[dict[str, Any]]:
        """Return the scores as the Hub lists them. Rows that are not on the Hub stay unnamed."""
        names = self._hub_sources("val")
        dataset = {
            "name": "Validation rows",
            "type": names[0] if len(names) == 1 else "unpublished",
        }
        metrics = [{"type": name, "value": value} for name, value in self.scores.items()]
        result = {"task": {"type": self.bundle.pipeline}, "dataset": dataset, "metrics": metrics}
        return [{"name": self.repo.rpartition("/")[2], "results": [result]}]

    def _without_folders(self, body: str) -> str:
        """Return the text of an adapter's card, whose code then names repositories."""
        if folder := self.bundle.local_base:
            body = body.replace(str(folder), folder.name)
        if folder and (base := self.bundle.base):
            body = body.replace(f"({folder.name!r}", f"({base!r}").replace(ITS_FOLDER, "")
        return body.replace(FOLDER, self.repo).strip()

    def _introduction(self) -> str:
        bases = [f"[{x}]({HUB_URL}{x})" for x in self.bundle.lineage.base_model if is_repo_id(x)]
        origin = f", from {' and '.join(bases)}" * bool(bases)
        parts = [f"# {self.repo.rpartition('/')[2]}", f"Made with entrenar{origin}."]
        if self.bundle.library in LOADING:
            imports, call = LOADING[self.bundle.library]
            call = call.format(task=self.bundle.pipeline, repo=self.repo)
            parts.append(f"```python\n{imports}\n\nmodel = {call}\n```")
        return "\n\n".join(parts)

    def _usage_of_gguf(self) -> str:
        """Return the command that serves each GGUF file, indented so that all of it is text."""
        lines, of_model = [], f"--hf-repo {self.repo} --hf-file"
        for name in self._gguf_names:
            flags = "--model BASE.gguf --lora" if name in self.bundle.gguf_adapters else of_model
            lines.append(f"    llama-server {flags} {one_line(shlex.quote(name))}")
        return "\n".join(["## With llama.cpp", "", *lines]) if lines else ""

    def _evaluation(self) -> str:
        baseline = self.run.summary.get("baseline", {}) if self.run else {}
        before = {name: figure(value) for name, value in baseline.items() if value is not None}
        rows = [[name, before.get(name, ""), figure(value)] for name, value in self.scores.items()]
        table = markdown_table(["Metric", "Starting model", "This model"], rows)
        return table and f"## Evaluation\n\nOn the validation rows of its training:\n\n{table}"


def _parsed(card: Path) -> tuple[dict[str, Any], str]:
    """Return a card's metadata and the text after it."""
    if not (found := FRONT_MATTER.match(text := read_text(card))):
        return {}, text
    metadata, _ = yaml_text.parse("\n" + found[1], card, may_repeat=True)
    if not isinstance(metadata, dict | None):
        raise InputError("its metadata should be a mapping of keys", card)
    return metadata or {}, text[found.end() :]


def _listed(value: Any) -> list[str]:
    return [str(x) for x in (value if isinstance(value, list) else [value]) if x is not None]


def _license_of_bases(bundle: Bundle) -> dict[str, Any]:
    """Return the licence that the cards of the base models have in common, if any."""
    found = list(map(_license_on_hub, bundle.lineage.base_model))
    if not found and bundle.local_base and (card := bundle.local_base / CARD).is_file():
        return _license_in(card)
    names = {str((terms.get("license"), terms.get("license_name"))) for terms in found}
    return found[0] if len(names) == 1 else {}


def _license_on_hub(repo: str) -> dict[str, Any]:
    try:
        terms = _license_in(HubRepo.open(repo, "model", None).fetch(CARD))
    except InputError:
        return {}
    if "license_link" in terms and "://" not in str(terms["license_link"]):  # one of its files
        terms["license_link"] = f"{HUB_URL}{repo}/blob/main/{terms['license_link']}"
    return terms


def _license_in(card: Path) -> dict[str, Any]:
    metadata, _ = _parsed(card)
    return {key: metadata[key] for key in LICENSE_KEYS if metadata.get(key)}
