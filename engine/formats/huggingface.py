"""A Hugging Face model's files, in a folder or on the Hub."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from engine.errors import InputError
from engine.formats.files import read_json
from engine.formats.safetensors import TensorFiles

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
DESCRIPTIONS = (CONFIG, GENERATION_CONFIG, WEIGHTS_INDEX)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # of a multimodal model
VISION = ("vision_tower", "multi_modal_projector")
BUFFERS = (".inv_freq", ".attn.bias", ".attn.masked_bias")  # which follow from the configuration


def is_vision(weight: str) -> bool:
    return weight.removeprefix("model.").startswith(VISION)


def locate(name: str, base: Path) -> str:
    """A folder as an absolute path, taken from `base`; or else the Hub id that `name` is."""
    path = base / os.path.expanduser(name)
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not path.exists()
    return name if is_hub_id and path.suffix != ".gguf" else str(path.resolve())


def is_gguf(path: Path) -> bool:
    """By its name, so that a damaged one is reported as such, or else by its first bytes."""
    if path.suffix == ".gguf" or not path.is_file():
        return path.suffix == ".gguf" and not path.is_dir()
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


@dataclass(frozen=True)
class ModelFiles:
    name: str  # as `locate` gives it
    revision: str | None  # the commit, for a model on the Hub
    folder: Path  # holds everything but, until they are asked for, a Hub model's weights

    @staticmethod
    def open(name: str, revision: str | None = None) -> ModelFiles:
        folder = Path(name)
        if not folder.is_absolute():
            # It is slow to import, and often not needed.
            from huggingface_hub import snapshot_download

            wanted = [
                *DESCRIPTIONS,
                *TOKENIZER_FILES,
                *PROCESSOR_FILES,
                "adapter_config.json",
                "entrenar.json",
            ]
            with hub_errors(name):
                folder = Path(snapshot_download(name, revision=revision, allow_patterns=wanted))
            return ModelFiles(name, folder.name, folder)
        if is_gguf(folder):
            message = "only eval, generate and inspect take a GGUF file; name what it was made from"
            raise InputError(message, folder)
        if not folder.is_dir():
            message = "expected a folder" if folder.exists() else "there is no such folder"
            raise InputError(message, folder)
        return ModelFiles(str(folder), None, folder)

    def whole_model(self) -> ModelFiles:
        """These files or, if they are a run that holds a model, that model's."""
        if (self.folder / "model" / CONFIG).exists() and not (self.folder / CONFIG).exists():
            return ModelFiles.open(str(self.folder / "model"))
        return self

    def fetch(self, file: str) -> Path:
        """The path of one file, which is downloaded if need be."""
        path = self.folder / file
        if self.revision and not path.exists():
            with hub_errors(self.name, file=file):
                from huggingface_hub import hf_hub_download

                return Path(hf_hub_download(self.name, file, revision=self.revision))
        if file == CONFIG and not path.exists() and (self.folder / "metrics.jsonl").exists():
            diverged = (self.folder / "last-good").exists()
            hint = "; its last-good folder holds one" if diverged else "; train --resume goes on"
            raise InputError(f"this run has no result, as it did not finish{hint}", self.folder)
        if not path.exists():
            raise InputError(_missing(file), self.folder)
        return path

    def weights(self, quantized: bool = False) -> TensorFiles:
        return TensorFiles(map(self.fetch, self.shards()), quantized, unused=BUFFERS)

    @property
    def has_weights(self) -> bool:
        """Without a download."""
        return not self.revision or all((self.folder / x).exists() for x in self.shards())

    def fingerprint(self) -> str:
        """A commit or, for a folder, a digest of each tensor's first row."""
        if self.revision:
            return self.revision
        weights, digest = self.weights(quantized=True), hashlib.sha256()
        for name in sorted(weights.forms):
            digest.update(weights.rows(name, 0, min(1, weights.forms[name].shape[0])).tobytes())
        return digest.hexdigest()

    def shards(self) -> list[str]:
        """The names of the files that hold its weights."""
        index = self.folder / WEIGHTS_INDEX
        if not index.exists() or (self.folder / WEIGHTS).exists():
            return [WEIGHTS]
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise InputError("it has no weight_map", index)
        for shard in shards.values():
            if not isinstance(shard, str) or Path(shard).name != shard or shard in ("", ".."):
                raise InputError(f"the shard {shard!r} is not a file in this folder", index)
        return sorted(set(shards.values()))


def _missing(file: str) -> str:
    reason = "; weights are only read from safetensors, never from pickles"
    return f"it has no {file}{reason if file.endswith('.safetensors') else ''}"


@contextmanager
def hub_errors(name: str, kind: str = "model", file: str = CONFIG) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        message = f"this {kind} is gated: accept its terms on huggingface.co, then set HF_TOKEN"
        raise InputError(message, name) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"the Hub has no such revision of this {kind}", name) from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        message = "not a folder or cached, and the Hub is out of reach (is HF_HUB_OFFLINE set?)"
        raise InputError(message, name) from None
    except errors.EntryNotFoundError:
        raise InputError(_missing(file), name) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        message = f"neither a folder here nor a {kind} on the Hub (a private one needs HF_TOKEN)"
        raise InputError(message, name) from None
    except errors.HfHubHTTPError as error:
        message = f"not a folder here, and the Hub answered {error.response.status_code}"
        raise InputError(message, name) from None
