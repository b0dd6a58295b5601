"""The models on the Hub that a saved model derives from, which its files record for its card."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from engine.formats.files import read_json
from engine.formats.huggingface import CONFIG, ModelFiles

CONFIG_KEY = "entrenar"  # in config.json
GGUF_BASES, GGUF_RELATION = "general.base_model", "entrenar.base_model_relation"
HUB_URL = "https://huggingface.co/"


class Lineage(NamedTuple):
    """A card's `base_model`, which is empty if no ancestor is on the Hub, and its relation."""

    base_model: tuple[str, ...] = ()
    base_model_relation: str = ""  # adapter, finetune, merge or quantized; empty for a base

    @classmethod
    def of(cls, files: ModelFiles) -> Self:
        if files.repo:
            return cls((files.name,))
        match read_json(files.folder / CONFIG).get(CONFIG_KEY):
            case {"base_model": list(names), "base_model_relation": str(relation)}:
                return cls(tuple(map(str, names)), relation)
        return cls()

    @classmethod
    def of_gguf(cls, metadata: Mapping[str, Any]) -> Self:
        keys = (x for x in metadata if x.startswith(GGUF_BASES) and x.endswith(".repo_url"))
        urls = (str(metadata[key]) for key in keys)
        names = tuple(x.removeprefix(HUB_URL) for x in urls if x.startswith(HUB_URL))
        return cls(names, str(metadata.get(GGUF_RELATION, "")))

    @classmethod
    def merged(cls, inputs: Iterable["Lineage"]) -> Self:
        """Return the lineage of weights that are computed from those of the inputs."""
        names = tuple(dict.fromkeys(name for x in inputs for name in x.base_model))
        return cls(names, "merge" if names[1:] else "finetune")

    def quantized(self) -> Self:
        """Return the lineage of a quantized copy. That of a fine-tune is still a fine-tune."""
        return self._replace(base_model_relation=self.base_model_relation or "quantized")

    def as_config(self) -> dict[str, Any]:
        return {CONFIG_KEY: self._asdict()} if self.base_model else {}

    def as_gguf(self) -> dict[str, Any]:
        urls = {f"{GGUF_BASES}.{i}.repo_url": HUB_URL + x for i, x in enumerate(self.base_model)}
        more = {f"{GGUF_BASES}.count": len(urls), GGUF_RELATION: self.base_model_relation}
        return urls | more if urls else {}
