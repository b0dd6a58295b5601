"""One pass over a source that reads and tokenizes its rows and gathers statistics."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from engine.data.cache.store import Entry
from engine.data.examples import Example
from engine.data.formats.row_formats import DatasetKind
from engine.data.readers.csv_records import looks_like_rows
from engine.data.readers.file_types import PLAIN_TEXT, suffix_of
from engine.data.readers.files import read_records
from engine.data.row_errors import Location, RowErrors, attempt
from engine.data.rows import Labeled, Row, Text, TextGroup
from engine.data.slices import RowSlice
from engine.data.sources import Source
from engine.data.splitting import NO_PROMPT_KEYS, PromptKeys, prompt_keys
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.data.tokenization.windows import windows
from engine.data.tokenization.workers import tokenize_rows
from engine.data.values import Fields
from engine.errors import InputError, placed
from engine.formats.text import open_text
from engine.seeds import Purpose, make_rng

T = TypeVar("T")
Progress: TypeAlias = Callable[[str, int], None]  # takes a source's name and its rows so far
Located: TypeAlias = tuple[int, int, PromptKeys, Example]  # after its line and its row's number

MAX_WINDOW = 2048
ROWS_SURVEYED = 200_000  # for the classes that a `limit` leaves out


class LengthLimit(NamedTuple):
    """The longest that an example may be, and what to do with a longer one."""

    tokens: int
    overlong: Literal["error", "drop", "truncate"]
    advice: str  # what to do about a row that is too long
    window: int  # tokens in each of the examples that plain text is cut into
    drop_fully_masked: bool = False  # a row of which truncation leaves nothing to learn from

    @classmethod
    def of_model(cls, context: int) -> Self:
        """Return the limit for evaluating a model, where no recipe sets one."""
        window = min(context, MAX_WINDOW)
        return cls(context, "error", "that is the model's context", window)

    def for_same_rows(self, context: int) -> "LengthLimit":
        """Return the limit under which another model reads the rows that were kept under this."""
        if self.overlong == "truncate":
            return self._replace(tokens=min(self.tokens, context))
        return self.of_model(context)._replace(window=min(self.window, context))


class Record(NamedTuple):
    """A row's fields as its file has them, with what they are parsed into, and its place."""

    fields: Fields
    row: Row
    place: Location


class BadRowsError(Exception):
    """A signal that a source added rows to `RowErrors`, and so must not be stored."""


class SourceReader:
    """One pass over a source, which yields the entries of its token store."""

    def __init__(
        self, source: Source, tokenizer: ExampleTokenizer, limit: LengthLimit, errors: RowErrors
    ):
        self.source, self.tokenizer, self.limit, self.errors = source, tokenizer, limit, errors
        self.parser = source.row_parser()
        self.labels: dict[str, list[int]] = {}  # each label's index, first file and first line
        self.counts = Counter[str]()
        self.tokens_used = np.zeros(tokenizer.vocab_size, bool)
        self.seen = 0  # rows, whether or not they are in the sample
        self.sampled = set(source.numbers) if source.numbers else None
        self.skipped = 0  # rows before the source's slice
        self.last = source.numbers[-1] if source.numbers else None
        tokenizer.warnings.clear()

    def entries(self, progress: Progress) -> Iterator[Entry]:
        before = self.errors.count
        self._choose_rows()
        for file, path in self._files():
            read = self._from_text if suffix_of(path) in PLAIN_TEXT else self._from_rows
            for line, number, keys, example in read(path):
                progress(self.source.name, self.seen)
                self.tokens_used[example.ids] = True
                label = self._label_index(example, file, line)
                yield Entry(example, file, line, label, number, keys)
        if self.errors.count > before:
            raise BadRowsError
        if self.source.slice and self.seen <= self.skipped:
            raise InputError("the slice in its split selects no row", self.source.name)
        if self.seen == self.source.limit and self.labels:
            self._survey_classes()

    def records(self) -> Iterator[Record]:
        """Yield the rows that `Source.numbers` selects, parsed but not tokenized."""
        for _, path in self._files():
            if suffix_of(path) in PLAIN_TEXT:
                for line, window in self._selected(self._windows(path)):
                    text = self.tokenizer.raw.decode(window.ids.tolist())
                    yield Record({"text": text}, Text(text), Location(path, line, None))
                continue
            for place, fields in self._selected(self._records(path)):
                if isinstance(row := attempt(self.parser, fields), InputError):
                    self.errors.add(row, place)
                else:
                    yield Record(fields, row, place)

    def notes(self) -> dict[str, Any]:
        return {
            "formats": self.parser.formats,
            "used": sorted(self.parser.used),
            "ignored": list(self.parser.ignored),
            "variables": self.parser.variables,
            "warnings": +self.tokenizer.warnings,
            "counts": self.counts,
            "labels": self.labels,
            "tokens": np.flatnonzero(self.tokens_used).tolist(),
        }

    def _files(self) -> Iterator[tuple[int, Path]]:
        """Yield the files, fetching each only when it is reached, as `limit` may stop earlier."""
        for number, file in enumerate(self.source.files):
            if self.seen != self.last:
                yield number, file.fetch()

    def _selected(self, items: Iterable[tuple[T, Any]]) -> Iterator[tuple[T, Any]]:
        """Yield the rows that the source selects, and every row that cannot be read."""
        for item in islice(items, self.last and self.last - self.seen):
            self.seen += 1
            is_sampled = self.sampled is None or self.seen in self.sampled
            if (is_sampled and self.seen > self.skipped) or isinstance(item[1], InputError):
                yield item

    def _choose_rows(self) -> None:
        """Apply the source's `slice`, then its `limit`, and then its `sample`."""
        source, bounds = self.source, self.source.slice or RowSlice(None, None, False)
        if source.numbers:
            return
        rows = (bounds.rows(self._count()) if bounds.needs_count else bounds.rows())[: source.limit]
        self.skipped, self.last = rows.start, rows.stop
        if sample := source.sample:
            count = max(self._count() - self.skipped, 0)
            rng = make_rng(sample.seed, Purpose.SAMPLE)
            drawn = rng.choice(count, min(sample.rows, count), False)
            self.sampled = set((drawn + self.skipped + 1).tolist())

    def _count(self) -> int:
        """Return the number of rows up to the last one that is selected, after a pass over them."""
        for _, path in self._files():
            items = self._windows(path) if suffix_of(path) in PLAIN_TEXT else self._records(path)
            sum(1 for _ in self._selected(items))
        count, self.seen = self.seen, 0
        return count

    def _records(self, path: Path) -> Iterator[tuple[Any, Any]]:
        return read_records(path, self.source.encoding, self.parser.known_names, self.source.header)

    def _from_rows(self, path: Path) -> Iterator[Located]:
        def keyed() -> Iterator[tuple[tuple[Location, int, Row | InputError], Row | InputError]]:
            for place, fields in self._selected(self._records(path)):
                row = attempt(self.parser, fields)
                yield (place, self.seen, row), row

        for (place, number, row), outcome in tokenize_rows(keyed(), self.tokenizer):
            if isinstance(outcome, InputError):
                self.errors.add(outcome, place)
                continue
            assert not isinstance(row, InputError)
            kept = self._within_limit(outcome, row)
            if isinstance(kept, InputError):
                self.errors.add(kept, place)
            elif kept is not None:
                yield place.line, number, prompt_keys(row), kept

    def _from_text(self, path: Path) -> Iterator[Located]:
        for line, example in self._selected(self._windows(path)):
            self.parser.formats["text"] += 1
            yield line, self.seen, NO_PROMPT_KEYS, example

    def _windows(self, path: Path) -> Iterator[tuple[Any, Any]]:
        with placed(path), open_text(path, self.source.encoding) as file:
            if self.source.kind not in (DatasetKind.EXAMPLES, DatasetKind.EVALUATION):
                raise InputError("this task needs rows, and not plain text; use JSON Lines or CSV")
            if self.source.format not in (None, "text"):
                raise InputError(f"plain text cannot have the format {self.source.format}")
            known = self.parser.known_names
            if not self.source.format and looks_like_rows(file.readline(1 << 16), known):
                advice = "rename it to .csv, .tsv or .jsonl, or give its source format: text"
                raise InputError(f"this is named as plain text, but seems to hold rows; {advice}")
            file.seek(0)
            yield from windows(file, self.tokenizer, self.limit.window)

    def _label_index(self, example: Example, file: int, line: int) -> int:
        if self.source.kind is not DatasetKind.CLASSES:
            return 0
        label = json.dumps(example.metadata)
        return self.labels.setdefault(label, [len(self.labels), file, line])[0]

    def _survey_classes(self) -> None:
        """Count the classes that the first file has, and that `limit` has left out."""
        found, parser = set(), self.source.row_parser()
        with suppress(InputError):
            for _, fields in islice(self._records(self.source.files[0].fetch()), ROWS_SURVEYED):
                if isinstance(row := attempt(parser, fields), Labeled):
                    found.add(json.dumps(row.label))
        self.counts["classes left out"] = sum(x[0] == '"' for x in found - self.labels.keys())

    def _within_limit(self, example: Example, row: Row) -> Example | InputError | None:
        max_length, overlong, advice, *_ = self.limit
        if (length := max(map(len, example.sequences))) <= max_length:
            return example
        if overlong == "error":
            return InputError(f"the row has {length:,} tokens, more than {max_length:,}; {advice}")
        if overlong == "drop":
            self.counts["dropped"] += 1
            return None
        if isinstance(row, Labeled | TextGroup):
            self.counts["truncated"] += 1
            return self.tokenizer.whole_texts(row, max_length)
        cut, problem = example.truncated(max_length), None
        if example.trained_count and not all(x.trained_count for x in cut.sequences):
            problem = "the row has nothing to train"
        elif cut.starts and np.array_equal(cut.sequences[0].ids, cut.sequences[1].ids):
            problem = "the row's two answers are the same"
        if problem and self.limit.drop_fully_masked:
            self.counts["dropped"] += 1
            return None
        if problem:
            return InputError(f"{problem} in its first {max_length:,} tokens; {advice}")
        self.counts["truncated"] += 1
        self.counts["trained tokens cut"] += example.trained_count - cut.trained_count
        return cut
