"""Reading and tokenising the rows of one source, with notes on what it held."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from engine.data.encoding import Encoder
from engine.data.examples import Example
from engine.data.parallel import encoded
from engine.data.problems import Place, Problems
from engine.data.reading import read_records, recognised
from engine.data.recognising import Recogniser
from engine.data.records import PLAIN_TEXT, suffix_of
from engine.data.rows import Labelled, Row
from engine.data.shapes import Wanted
from engine.data.sources import Source
from engine.data.splitting import ONE_TEXT, PromptKeys, prompt_keys
from engine.data.store import Entry
from engine.data.tables import looks_like_rows
from engine.data.windows import windows
from engine.errors import InputError, placed
from engine.formats.text import open_text
from engine.seeds import Purpose, stream

T = TypeVar("T")
Report: TypeAlias = Callable[[str, int], None]  # of a source's name, and its rows so far
Found: TypeAlias = tuple[int, PromptKeys, Example]  # with its line and its prompt's keys

WINDOW = 2048
ROWS_SURVEYED = 200_000  # for the classes that a `limit` leaves out


class LengthLimit(NamedTuple):
    tokens: int
    overlong: Literal["error", "drop", "truncate"]
    advice: str  # what to do about a row that is too long
    window: int  # tokens in each of the examples that plain text is cut into

    @staticmethod
    def of_model(context: int) -> "LengthLimit":
        """For measuring a model, where no recipe sets one."""
        return LengthLimit(context, "error", "that is the model's context", min(context, WINDOW))


class BadRowsError(Exception):
    """A source that has rows among the `Problems`, and so is not stored."""


class SourceReader:
    """One pass over a source, which yields the entries of its store."""

    def __init__(self, source: Source, encoder: Encoder, limit: LengthLimit, problems: Problems):
        self.source, self.encoder, self.limit, self.problems = source, encoder, limit, problems
        self.recognise = self._recogniser()
        self.labels: dict[str, list[int]] = {}  # each one's number, and its first file and line
        self.counts = Counter[str]()
        self.tokens_used = np.zeros(encoder.vocabulary, bool)
        self.seen = 0  # rows, whether or not they are in the sample
        self.drawn: set[int] | None = None
        encoder.doubts.clear()

    def entries(self, report: Report) -> Iterator[Entry]:
        before = self.problems.count
        self._draw_sample()
        for file, path in self._files():
            is_text = suffix_of(path) in PLAIN_TEXT
            for line, keys, example in self._of_text(path) if is_text else self._of_rows(path):
                report(self.source.name, self.seen)
                self.tokens_used[example.ids] = True
                yield Entry(example, file, line, self._label_number(example, file, line), keys)
        if self.problems.count > before:
            raise BadRowsError
        if self.seen == self.source.limit and self.labels:
            self._survey_classes()

    def notes(self) -> dict[str, Any]:
        return {
            "shapes": self.recognise.shapes,
            "used": sorted(self.recognise.used),
            "ignored": list(self.recognise.ignored),
            "variables": self.recognise.variables,
            "doubts": +self.encoder.doubts,
            "counts": self.counts,
            "labels": self.labels,
            "tokens": np.flatnonzero(self.tokens_used).tolist(),
        }

    def _recogniser(self) -> Recogniser:
        source = self.source
        return Recogniser(source.columns, source.format, source.system, source.wanted)

    def _files(self) -> Iterator[tuple[int, Path]]:
        """Each is fetched as it is reached, so a `limit` spares the rest."""
        for number, file in enumerate(self.source.files):
            if self.seen != self.source.limit:
                yield number, file.fetch()

    def _chosen(self, items: Iterable[tuple[T, Any]]) -> Iterator[tuple[T, Any]]:
        """Yield those that `limit` and `sample` take. One that cannot be read is always told."""
        for item in islice(items, self.source.limit and self.source.limit - self.seen):
            self.seen += 1
            if self.drawn is None or self.seen in self.drawn or isinstance(item[1], InputError):
                yield item

    def _draw_sample(self) -> None:
        """Choose the rows of the source's `sample`, after a pass that only counts them."""
        if not (sample := self.source.sample):
            return
        for _, path in self._files():
            items = self._windows(path) if suffix_of(path) in PLAIN_TEXT else self._records(path)
            sum(1 for _ in self._chosen(items))
        rows, self.seen = self.seen, 0
        drawn = stream(sample.seed, Purpose.SAMPLE).choice(rows, min(sample.rows, rows), False)
        self.drawn = set((drawn + 1).tolist())

    def _records(self, path: Path) -> Iterator[tuple[Any, Any]]:
        return read_records(path, self.source.encoding, self.recognise.known_names)

    def _of_rows(self, path: Path) -> Iterator[Found]:
        def keyed() -> Iterator[tuple[tuple[Place, PromptKeys], Row | InputError]]:
            for place, fields in self._chosen(self._records(path)):
                row = recognised(fields, self.recognise)
                yield (place, ONE_TEXT if isinstance(row, InputError) else prompt_keys(row)), row

        for (place, keys), outcome in encoded(keyed(), self.encoder):
            kept = self._within_limit(outcome) if isinstance(outcome, Example) else outcome
            if isinstance(kept, InputError):
                self.problems.add(kept, place)
            elif kept is not None:
                yield place.line, keys, kept

    def _of_text(self, path: Path) -> Iterator[Found]:
        for line, example in self._chosen(self._windows(path)):
            self.recognise.shapes["text"] += 1
            yield line, ONE_TEXT, example

    def _windows(self, path: Path) -> Iterator[tuple[Any, Any]]:
        with placed(path), open_text(path, self.source.encoding) as file:
            if self.source.wanted not in (Wanted.EXAMPLES, Wanted.MEASURES):
                raise InputError("this task needs rows, and not plain text; use JSON Lines or CSV")
            if self.source.format not in (None, "text"):
                raise InputError(f"plain text cannot have the format {self.source.format}")
            known = self.recognise.known_names
            if not self.source.format and looks_like_rows(file.readline(1 << 16), known):
                advice = "rename it to .csv, .tsv or .jsonl, or give its source format: text"
                raise InputError(f"this is named as plain text, but seems to hold rows; {advice}")
            file.seek(0)
            yield from windows(file, self.encoder, self.limit.window)

    def _label_number(self, example: Example, file: int, line: int) -> int:
        if self.source.wanted is not Wanted.CLASSES:
            return 0
        return self.labels.setdefault(json.dumps(example.note), [len(self.labels), file, line])[0]

    def _survey_classes(self) -> None:
        """Count the classes that the first file has, and that `limit` has left out."""
        found, recognise = set(), self._recogniser()
        with suppress(InputError):
            for _, fields in islice(self._records(self.source.files[0].fetch()), ROWS_SURVEYED):
                if isinstance(row := recognised(fields, recognise), Labelled):
                    found.add(json.dumps(row.label))
        self.counts["classes left out"] = sum(x[0] == '"' for x in found - self.labels.keys())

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
