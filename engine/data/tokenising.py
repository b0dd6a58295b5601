"""From a source's files to its store, once for as long as nothing that affects it changes."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import jinja2
import numpy as np
import tokenizers

from engine.cache import cache_folder
from engine.data.encoding import Encoder
from engine.data.examples import Example
from engine.data.parallel import encoded
from engine.data.problems import Problems
from engine.data.reading import recognised_rows
from engine.data.recognising import Recogniser
from engine.data.records import PLAIN_TEXT, suffix_of
from engine.data.shapes import Wanted
from engine.data.sources import Source
from engine.data.store import Store, write_store
from engine.data.tables import looks_like_rows
from engine.data.windows import windows
from engine.errors import InputError, placed
from engine.formats.text import WINDOWS, encoding_of, open_text

Report: TypeAlias = Callable[[str, int], None]  # of a source's name, and its rows so far

WINDOW = 2048


class LengthLimit(NamedTuple):
    tokens: int
    overlong: Literal["error", "drop", "truncate"]
    advice: str  # what to do about a row that is too long
    window: int  # tokens in each of the examples that plain text is cut into

    @staticmethod
    def of_model(context: int) -> "LengthLimit":
        """For measuring a model, where no recipe sets one."""
        return LengthLimit(context, "error", "that is the model's context", min(context, WINDOW))


class _BadRowsError(Exception):
    pass


def tokenised(
    source: Source, encoder: Encoder, limit: LengthLimit, problems: Problems, report: Report
) -> Store | None:
    """None if it has bad rows, which are then among `problems`."""
    path, names = (
        cache_folder("data") / _key(source, encoder, limit),
        [x.name for x in source.files],
    )
    with suppress(OSError):
        try:
            return Store(path, names)
        except ValueError:  # it may be a link into a read-only cache
            path.unlink()
    try:
        reading = _Reading(source, encoder, limit, problems)
        write_store(path, reading.rows(report), reading.notes)
        return Store(path, names)
    except _BadRowsError:
        return None
    except FileNotFoundError as error:
        if error.filename not in (str(path), str(path.resolve())):
            raise
    return tokenised(source, encoder, limit, problems, report)  # the cache was deleted meanwhile


def _key(source: Source, encoder: Encoder, limit: LengthLimit) -> str:
    code = sorted(
        [*Path(__file__).parent.glob("*.py"), Path(__file__).parents[1] / "formats/text.py"]
    )
    parts = [
        [(file.sha256, suffix_of(Path(file.name))) for file in source.files],
        [dict(source.columns), source.format, source.system, source.limit, limit],
        [source.wanted.name, *encoder.identity()],
        [tokenizers.__version__, jinja2.__version__, *(path.read_text("utf-8") for path in code)],
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class _Reading:
    def __init__(self, source: Source, encoder: Encoder, limit: LengthLimit, problems: Problems):
        self.source, self.encoder, self.limit, self.problems = source, encoder, limit, problems
        self.recognise = Recogniser(source.columns, source.format, source.system, source.wanted)
        self.labels: dict[
            str, list[int]
        ] = {}  # each one's rows, and the file and line of its first
        self.counts, self.not_unicode = Counter[str](), list[int]()
        self.tokens_used = np.zeros(encoder.vocabulary, bool)
        self.read = 0
        encoder.doubts.clear()

    def rows(self, report: Report) -> Iterator[tuple[int, int, Example]]:
        before = self.problems.count
        for file in range(len(self.source.files)):
            left = self.source.limit and self.source.limit - self.read
            for line, example in self._of_file(file, left) if left != 0 else ():
                self.read += 1
                report(self.source.name, self.read)
                if example is not None:
                    self.tokens_used[example.ids] = True
                    if self.source.wanted is Wanted.CLASSES:
                        self.labels.setdefault(json.dumps(example.note), [0, file, line])[0] += 1
                    yield file, line, example
        if self.problems.count > before:
            raise _BadRowsError

    def notes(self) -> dict[str, Any]:
        return {
            "shapes": self.recognise.shapes,
            "used": sorted(self.recognise.used),
            "ignored": list(self.recognise.ignored),
            "doubts": +self.encoder.doubts,
            "counts": self.counts,
            "labels": self.labels,
            "not_unicode": self.not_unicode,
            "tokens": np.flatnonzero(self.tokens_used).tolist(),
        }

    def _of_file(self, number: int, most: int | None) -> Iterator[tuple[int, Example | None]]:
        path = self.source.files[number].fetch()
        encoding = None if suffix_of(path) == ".parquet" else encoding_of(path)
        self.not_unicode += [number] * (encoding == WINDOWS)
        if suffix_of(path) not in PLAIN_TEXT:
            found = islice(recognised_rows(path, encoding, self.recognise), most)
            for place, outcome in encoded(((x.place, x.row) for x in found), self.encoder):
                kept = self._within_limit(outcome) if isinstance(outcome, Example) else outcome
                if isinstance(kept, InputError):
                    self.problems.add(kept, place)
                yield place.line, None if isinstance(kept, InputError) else kept
            return
        with placed(path), open_text(path, encoding) as file:
            if self.source.wanted not in (Wanted.EXAMPLES, Wanted.MEASURES):
                raise InputError("this task needs rows, and not plain text; use JSON Lines or CSV")
            if self.source.format not in (None, "text"):
                raise InputError(f"plain text cannot have the format {self.source.format}")
            if not self.source.format and looks_like_rows(
                file.readline(1 << 16), self.recognise.known_names
            ):
                advice = "rename it to .csv, .tsv or .jsonl, or give its source format: text"
                raise InputError(f"this is named as plain text, but seems to hold rows; {advice}")
            file.seek(0)
            for line, example in islice(windows(file, self.encoder, self.limit.window), most):
                self.recognise.shapes["text"] += 1
                yield line, example

    def _within_limit(self, example: Example) -> Example | InputError | None:
        most, overlong, advice, _ = self.limit
        if (length := max(map(len, example.sequences))) <= most:
            return example
        if overlong == "error":
            return InputError(f"the row has {length:,} tokens, more than {most:,}; {advice}")
        if overlong == "drop":
            self.counts["dropped"] += 1
            return None
        cut = example.truncated(most)
        if example.trained_count and not all(x.trained_count for x in cut.sequences):
            return InputError(
                f"the row has nothing to train in its first {most:,} tokens; {advice}"
            )
        if cut.seam and np.array_equal(cut.ids[: cut.seam], cut.ids[cut.seam :]):
            return InputError(
                f"the row's two answers are the same in its first {most:,} tokens; {advice}"
            )
        self.counts["truncated"] += 1
        self.counts["trained tokens cut"] += example.trained_count - cut.trained_count
        return cut
