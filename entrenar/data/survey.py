"""Telling from a file's first rows which task they suit, and which of their fields are which."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from engine.data.formats.row_formats import FIELDS, DatasetKind
from engine.data.formats.row_parser import RowParser
from engine.data.formats.unused_fields import METADATA_WORDS
from engine.data.labels import read_value
from engine.data.values import Fields, field_name, is_absent
from engine.errors import InputError
from entrenar.text import counted

# What people call our fields, the likeliest first.
SYNONYMS = {
    "messages": "conversation chat dialogue dialog",
    "instruction": "instruction prompt question query problem user input",
    "input": "input context passage",
    "output": "output completion answer response solution target assistant chosen",
    "system": "system system_prompt system_message",
    "text": "content document body sentence",
}
PAIR_SYNONYMS = {
    "prompt": "prompt instruction question query problem input",
    "chosen": "chosen chosen_response response_chosen preferred accepted",
    "rejected": "rejected rejected_response response_rejected dispreferred",
    "system": SYNONYMS["system"],
}
CLASS_NAMES = [
    "class",
    "classes",
    "category",
    "categories",
    "intent",
    "sentiment",
    "emotion",
    "topic",
    "tag",
    "tags",
]
VALUE_NAMES = ["score", "rating", "stars", "value", "price"]
LABEL_NAMES = ("label", "labels", "target", *CLASS_NAMES, *VALUE_NAMES)
TEXT_NAMES = [
    "text",
    "sentence",
    "content",
    "body",
    "document",
    "review",
    "message",
    "utterance",
    "comment",
]
KNOWN = {*FIELDS, *" ".join([*SYNONYMS.values(), *PAIR_SYNONYMS.values()]).split(), *LABEL_NAMES}
CHATS = {"messages", "conversations", "input_ids"}
MOST_FIELDS = 4  # among more, a category or a score is taken to be a document's metadata
FEW_VALUES = 20


class Survey(NamedTuple):
    """Some rows of a file, and the columns that the caller has mapped."""

    rows: Sequence[Fields]
    given: Mapping[str, str]

    @property
    def names(self) -> dict[str, str]:
        """The rows' fields as they are written, by their normalized names."""
        return {field_name(name): name for row in self.rows for name in row}

    def kind(self) -> tuple[DatasetKind, str]:
        """Return the kind of data that the rows seem to be, and the reason."""
        given, found = self.given.keys(), self._found(SYNONYMS)
        is_answered = bool(given & {*CHATS, "completion", "output"})
        if not is_answered and (given & {"chosen", "rejected"} or self._are_pairs()):
            return DatasetKind.PAIRS, "each row has a chosen and a rejected answer"
        label, has_answers = self._label(), {"instruction", "output"} <= found.keys()
        is_answered |= bool(self.names.keys() & CHATS) or "messages" in found
        is_answered |= has_answers and found["output"] != label
        if label and ("label" in given or not is_answered):
            return self._kind_of_label(label)
        if is_answered or has_answers:
            return DatasetKind.EXAMPLES, "the rows have prompts and answers to learn"
        return DatasetKind.EXAMPLES, "the data is text with no answer or label, to be continued"

    def columns(self, kind: DatasetKind) -> dict[str, str]:
        """Return the mapping from our names to the file's, where the two differ."""
        if kind in (DatasetKind.CLASSES, DatasetKind.VALUES):
            guessed = self._labelled_columns()
        elif self.given:
            guessed = {}
        else:
            guessed = (
                self._found(PAIR_SYNONYMS)
                if kind is DatasetKind.PAIRS
                else self._answered_columns(kind)
            )
        return {ours: x for ours, x in guessed.items() if ours != field_name(x)} | dict(self.given)

    def _found(self, synonyms: Mapping[str, str]) -> dict[str, str]:
        found, left = {}, self.names
        for ours, names in synonyms.items():
            if theirs := next((name for name in names.split() if name in left), None):
                found[ours] = left.pop(theirs)
        return found

    def _values(self, name: str) -> list[object]:
        named = field_name(name)
        values = (x for row in self.rows for key, x in row.items() if field_name(key) == named)
        return [value for value in values if not is_absent(value)]

    def _are_pairs(self) -> bool:
        with suppress(InputError, IndexError):  # the parser knows other tools' names for them
            return bool(RowParser(kind=DatasetKind.PAIRS)(self.rows[0]))
        return {"chosen", "rejected"} <= self._found(PAIR_SYNONYMS).keys()

    def _label(self) -> str | None:
        """Return the field that seems to be a label: by its name, or as one of only two."""
        names = self.names
        if label := self.given.get("label") or names.get("label") or names.get("labels"):
            return label
        content = [x for x in names if x not in METADATA_WORDS or x in LABEL_NAMES]
        named = [x for x in LABEL_NAMES if x in names and len(content) <= MOST_FIELDS]
        others = [x for x in content[::-1] if len(content) == 2 and x not in TEXT_NAMES]
        for name in (*named, *others):
            values = self._values(name)
            if _as_numbers(values) or _is_categorical(values, is_named=name in CLASS_NAMES):
                return names[name]
        return None

    def _kind_of_label(self, label: str) -> tuple[DatasetKind, str]:
        values, name = self._values(label), field_name(label)
        numbers, count = _as_numbers(values), len(set(map(str, values)))
        are_codes = all(x.is_integer() for x in numbers) and name not in VALUE_NAMES
        if numbers and not (are_codes and (count <= FEW_VALUES or _is_categorical(values, False))):
            return (
                DatasetKind.VALUES,
                f"{label} holds numbers from {min(numbers):g} to {max(numbers):g}",
            )
        return (
            DatasetKind.CLASSES,
            f"{label} has {counted(count, 'value')} in {counted(len(values), 'row')}",
        )

    def _labelled_columns(self) -> dict[str, str]:
        names, label = self.names, self._label()
        others = [name for name in names.values() if field_name(name) != field_name(label or "")]
        if label is None or not others:
            raise self._undecided("‹column› text=NAME ‹column› label=NAME")
        named = (names[x] for x in TEXT_NAMES if names.get(x) in others)
        longest = max(
            others, key=lambda name: sum(len(x) for x in self._values(name) if isinstance(x, str))
        )
        return {"text": next(named, longest), "label": label}

    def _answered_columns(self, kind: DatasetKind) -> dict[str, str]:
        written, found = self.names.keys(), self._found(SYNONYMS)
        has_answer = "output" in found or not kind.needs_answer
        if CHATS & written or not written:
            used = ["system"]
        elif "instruction" in found and has_answer and "messages" not in found:
            used = ["instruction", "input", "output", "system"]
        elif "messages" in found or ("text" in found and "text" not in written):
            used = ["messages", "system"] if "messages" in found else ["text"]
        elif "instruction" in found and not written - {found["instruction"], *METADATA_WORDS}:
            raise InputError("these prompts have no answers; ‹template› grpo learns from rewards")
        elif written & set(FIELDS):
            used = []
        else:
            raise self._undecided("‹column› prompt=NAME ‹column› completion=NAME")
        is_pair = "input" not in found and not {"instruction", "history"} & written
        ours_for = {"instruction": "prompt", "output": "completion"} if is_pair else {}
        return {ours_for.get(ours, ours): found[ours] for ours in used if ours in found}

    def _undecided(self, flags: str) -> InputError:
        return InputError(
            f"say which of {', '.join(self.names.values()) or 'the fields'} to train on: {flags}"
        )


def _as_numbers(values: Sequence[object]) -> list[float]:
    """Return the values as numbers if all of them are, and else nothing."""
    with suppress(InputError):
        return list(map(read_value, values))
    return []


def _is_categorical(values: Sequence[object], is_named: bool) -> bool:
    """Whether values repeat as classes do. Under a name for classes, they need do so less."""
    count = len(set(map(str, values)))
    return count > 1 and (
        3 * count <= len(values) or (is_named and count <= max(FEW_VALUES, len(values) / 2))
    )
