"""The rules by which `datasets` assigns a repository's files to the splits of a data set."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

Splits = dict[str, list[str]]

READABLE = {  # extensions, each with its format
    "parquet": "parquet",
    **dict.fromkeys(("jsonl", "json", "ndjson"), "json"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    "txt": "text",
}
MEDIA = ("png", "jpg", "jpeg", "webp", "wav", "mp3", "mp4")
UNREADABLE = ("arrow", "zip", "tar", "xml", "pdf", *MEDIA)
PRIORITY = {"parquet": 5, "arrow": 4, "jsonl": 3, "json": 2, "csv": 1}  # breaks ties in frequency
IGNORED = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
# `datasets` would take these for data, if they were the most frequent or were named as a split.
NEVER_DATA = re.compile(
    r"(requirements|LICEN[CS]E|README).*\.txt|dummy_data\.zip|.*\.(md|py|sh|ipynb)"
)
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # in image and audio data sets

SHARD = re.compile(r"data/([^/]+)-[0-9]{5}-of-[0-9]{5}[^/]*\.[^/]*")
KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
SEP = "[-._ 0-9]"
IN_FOLDER_NAME = ("**/{}/**", f"**/{{}}{SEP}*/**", f"**/*{SEP}{{}}/**", f"**/*{SEP}{{}}{SEP}*/**")
IN_FILE_NAME = (f"**/{{}}{SEP}*", f"**/*{SEP}{{}}{SEP}*")


def inferred_splits(files: Sequence[str]) -> Splits:
    """Infer splits from the names of shards, else of folders, else of files; else all is train."""
    files = matching(files, "**")
    splits: Splits = {}
    for shard in filter(None, map(SHARD.fullmatch, files)):
        splits.setdefault(shard[1], []).append(shard[0])
    splits = splits or _by_keyword(files, IN_FOLDER_NAME) or _by_keyword(files, IN_FILE_NAME)
    return {name: of_one_format(x) for name, x in (splits or {"train": list(files)}).items()}


def _by_keyword(files: Sequence[str], patterns: Sequence[str]) -> Splits:
    splits: Splits = {}
    for split, words in KEYWORDS.items():
        for word in words:
            candidates = [file for file in files if word in file]
            for pattern in patterns:
                splits.setdefault(split, []).extend(matching(candidates, pattern.format(word)))
    return {split: found for split, found in splits.items() if found}


def matching(files: Iterable[str], glob: str) -> list[str]:
    """Return the files that a glob matches, sorted. Hidden and ignored ones must be named in it."""
    pattern = posixpath.normpath(glob).split("/")
    pattern += ["*"] * (pattern[-1] == "**")

    def is_allowed(path: list[str]) -> bool:
        is_ignored = path[-1] in IGNORED or NEVER_DATA.fullmatch(path[-1])
        is_visible = _count_hidden(path) == _count_hidden(pattern)
        return is_visible and (path[-1] == pattern[-1] or not is_ignored)

    return sorted(x for x in files if _matches(path := x.split("/"), pattern) and is_allowed(path))


def _matches(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """Match a path to a glob, part by part: `*` stays within one part, and `**` spans any."""
    reached = [0]
    for word in pattern:
        if word == "**":
            reached = list(range(reached[0], len(path) + 1))
        else:
            reached = [i + 1 for i in reached if i < len(path) and fnmatchcase(path[i], word)]
        if not reached:
            return False
    return len(path) in reached


def _count_hidden(path: Sequence[str]) -> tuple[int, int]:
    """Count a path's hidden parts, and its folders such as __MACOSX."""
    return sum(x.startswith(".") for x in path), sum(x.startswith("__") for x in path[:-1])


def extensions(file: str) -> list[str]:
    """Return a file's extensions that name a data format: `jsonl` for train.v2.jsonl.zst."""
    return [x for x in posixpath.basename(file).split(".")[1:] if x in READABLE or x in UNREADABLE]


def of_one_format(files: Sequence[str]) -> list[str]:
    """Keep the files of the most frequent format. The rest are copies of the rows, or not data."""
    counts = Counter(
        (posixpath.basename(x) not in METADATA, y) for x in files for y in extensions(x)
    )

    def rank(key: tuple[bool, str]) -> tuple[bool, int, int, str]:
        is_data, extension = key
        return is_data, counts[key], PRIORITY.get(extension, 0), extension

    _, best = max(counts, key=rank, default=(False, ""))
    same_format = {x for x, kind in READABLE.items() if kind == READABLE.get(best)} or {best}
    return [x for x in dict.fromkeys(files) if same_format & set(extensions(x))]
