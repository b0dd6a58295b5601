"""The files of a data set on the Hub. Its loading script, if it has one, is never run."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import InputError
from engine.formats.files import written_aside
from engine.formats.huggingface import hub_errors

CARD = "README.md"
FORMATS = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")  # the best first
NOT_DATA = re.compile(r"(^|/)(\.|dataset_(infos?|dict)\.json$|(config|state)\.json$|LICENSE)")
# The words in a file's path that put it in a split, where the card does not.
SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


class HubData(NamedTuple):
    name: str
    revision: str  # the commit
    files: Sequence[str]

    @staticmethod
    def open(name: str, revision: str) -> "HubData":
        from huggingface_hub import HfApi, constants, snapshot_download

        with hub_errors(name, "data set"):
            wanted = {"repo_type": "dataset", "revision": revision, "allow_patterns": [CARD]}
            folder = Path(snapshot_download(name, **wanted))  # type: ignore[call-overload]
            # A commit's files never change, so their names are kept for use offline.
            listing = folder.parents[1] / f"entrenar-{folder.name}.txt"
            if not listing.exists() and constants.HF_HUB_OFFLINE:
                files = [str(x.relative_to(folder)) for x in folder.rglob("*") if x.is_file()]
                return HubData(name, folder.name, sorted(files))
            if not listing.exists():
                files = HfApi().list_repo_files(name, repo_type="dataset", revision=folder.name)
                with written_aside(listing) as draft:
                    draft.write_text("\n".join(sorted(files)), encoding="utf-8")
        return HubData(name, folder.name, listing.read_text(encoding="utf-8").split("\n"))

    def fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        with hub_errors(self.name, "data set", file):
            return Path(
                hf_hub_download(self.name, file, repo_type="dataset", revision=self.revision)
            )

    def select(self, subset: str | None, split: str) -> list[str]:
        subsets = self._declared() or self._by_folder()
        if subset is None:
            subset = next(iter(subsets)) if len(subsets) == 1 else "default"
        if subset not in subsets:
            raise InputError(f"set subset to one of: {', '.join(subsets)}", self.name)
        splits = subsets[subset]
        if not any(splits.values()):
            message = (
                "it has no JSON, CSV, Parquet or text files, and loading scripts are never run"
            )
            raise InputError(message, self.name)
        if not splits.get(split):
            known = ", ".join(name for name, files in splits.items() if files)
            raise InputError(f"it has no split '{split}'; expected one of: {known}", self.name)
        return splits[split]

    @property
    def _data_files(self) -> list[str]:
        readable = (x for x in self.files if x.removesuffix(".gz").endswith(FORMATS))
        return [x for x in readable if not NOT_DATA.search(x)]

    def _declared(self) -> dict[str, dict[str, list[str]]]:
        """What the card's `configs` say."""
        from huggingface_hub import metadata_load

        card = self.fetch(CARD) if CARD in self.files else None
        subsets = {}
        try:
            for config in ((card and metadata_load(card)) or {}).get("configs") or []:
                folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
                subsets[str(config["config_name"])] = splits = self._splits(
                    folder, config.get("data_files")
                )
                subsets |= {"default": splits} if config.get("default") else {}
        except Exception as error:  # YAML's own among them
            raise InputError(
                f"the configs in its {CARD} are damaged: {error!r}", self.name
            ) from None
        return subsets

    def _splits(self, folder: str, data_files: Any) -> dict[str, list[str]]:
        if not data_files:
            return _by_name([x for x in self._data_files if x.startswith(folder)], folder)
        if isinstance(data_files, str) or isinstance(data_files[0], str):
            data_files = [{"split": "train", "path": data_files}]
        splits = {}
        for entry in data_files:
            globs = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
            files = (x for glob in globs for x in self._data_files if _matches(x, folder + glob))
            splits[str(entry["split"])] = list(dict.fromkeys(files))
        return splits

    def _by_folder(self) -> dict[str, dict[str, list[str]]]:
        """Top folders are subsets, unless there is but one or they are named as splits."""
        folders = dict.fromkeys(x.partition("/")[0] for x in self._data_files if "/" in x)
        names = [x for x in folders if not re.fullmatch("|".join(SPLIT_WORDS.values()), x)]
        subsets = {name: self._splits(f"{name}/", None) for name in names}
        is_one = len(names) < 2 and not (names and any("/" not in x for x in self._data_files))
        outside = [x for x in self._data_files if is_one or x.partition("/")[0] not in names]
        return subsets | ({"default": _by_name(outside, "")} if outside or is_one else {})


def _matches(file: str, glob: str) -> bool:
    """`*` stays within a folder, and `**` does not."""
    glob = glob.removeprefix("./")
    if "**" in glob:
        return fnmatchcase(file, glob.replace("**/", "*"))
    return file.count("/") == glob.count("/") and fnmatchcase(file, glob)


def _by_name(files: Sequence[str], folder: str) -> dict[str, list[str]]:
    """Of one format, as others are copies of the same rows, or no data at all."""
    by_format = ([x for x in files if x.removesuffix(".gz").endswith(kind)] for kind in FORMATS)
    files = next(filter(None, by_format), [])
    splits = {
        split: [x for x in files if re.search(rf"(?<![a-z])({words})(?![a-z])", x[len(folder) :])]
        for split, words in SPLIT_WORDS.items()
    }
    return splits if any(splits.values()) else {"train": list(files)}
