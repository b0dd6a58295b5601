"""Telling from a file's first rows which task they suit, and which of their fields are which."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple, TypeVar

from engine.data.formats.row_formats import FIELDS, DatasetKind
from engine.data.formats.row_parser import RowParser
from engine.data.formats.unused_fields import is_metadata
from engine.data.labels import read_value, read_vote
from engine.data.values import Fields, field_name, is_absent
from engine.errors import InputError
from entrenar.text import counted

T = TypeVar("T")

# What people call our fields, the likeliest first.
SYNONYMS = {
    "messages": "conversation chat dialogue dialog",
    "instruction": "instruction prompt question query problem user input",
    "input": "input context passage",
    "output": "output completion answer response solution target assistant chosen generated",
    "system": "system system_prompt system_message",
    "text": "content document body sentence",
}
PAIR_SYNONYMS = {
    "prompt": "prompt instruction question query problem input",
    "chosen": "chosen chosen_response response_chosen preferred accepted",
    "rejected": "rejected rejected_response response_rejected dispreferred",
    "system": SYNONYMS["system"],
}
VOTE_SYNONYMS = {"label": "label kto_tag vote feedback thumbs thumbs_up rating"}
RANKED_SYNONYMS = {
    "anchor": "anchor query question",
    "positive": "positive pos positive_passage",
    "negative": "negative neg hard_negative hard_negatives",
}
SEARCH_SYNONYMS = RANKED_SYNONYMS | {"positive": "positive pos passage document doc answer"}
TWO_TEXTS = [
    *[("text", "text_pair"), ("sentence1", "sentence2"), ("sentence_a", "sentence_b")],
    *[("text1", "text2"), ("text_a", "text_b"), ("question1", "question2")],
    ("premise", "hypothesis"),
    *product(("query", "question"), ("passage", "document", "doc", "answer", "text")),
]
CLEAR_NAMES = ("class", "classes", "intent", "sentiment", "emotion")  # never those of metadata
CLASS_NAMES = (*CLEAR_NAMES, "category", "categories", "topic", "tag", "tags")
VALUE_NAMES = ("score", "rating", "stars", "value", "price")
LABEL_NAMES = ("label", "labels", "target", *CLASS_NAMES, *VALUE_NAMES)
TEXT_NAMES = ("text", "sentence", "content", "body", "document", "review", "message", "utterance")
KNOWN = {*FIELDS, *" ".join([*SYNONYMS.values(), *PAIR_SYNONYMS.values()]).split(), *LABEL_NAMES}
KNOWN |= {name for pair in TWO_TEXTS for name in pair}
CHATS = {"messages", "conversations", "input_ids"}
MOST_FIELDS = 4  # among more, a category or a score is taken to be a document's metadata
LONGEST_NAME = 3  # words, of a field
FEW_VALUES, NEARLY_ALL = 20, 0.75
LABEL_FLAGS = "‹column› text=NAME ‹column› label=NAME"
RANKED_FLAGS = "‹column› anchor=NAME ‹column› positive=NAME"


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
        given, found, label = self.given.keys(), self._found(SYNONYMS), self._label()
        is_answered = bool(given & {*CHATS, "completion", "output"})
        if not is_answered and (given & {"chosen", "rejected"} or self._are_pairs()):
            return DatasetKind.PAIRS, "each row has a chosen and a rejected answer"
        if {"anchor", "positive"} <= given | self._found(RANKED_SYNONYMS).keys():
            return DatasetKind.EMBEDDING, "each row has an anchor and its positive"
        has_answers = "output" in found and ("instruction" in found or "prompt" in given)
        is_answered |= has_answers and found["output"] != label
        is_answered |= bool(self.names.keys() & CHATS) or "messages" in found
        if is_answered and "label" not in given and self._are_votes():
            return DatasetKind.VOTES, "each answer is voted good or bad"
        if label and ("label" in given or not is_answered):
            return self._kind_of_label(label)
        if is_answered:
            return DatasetKind.EXAMPLES, "the rows have prompts and answers to learn"
        return DatasetKind.EXAMPLES, "no field looks like an answer or a label, so it is plain text"

    def kind_without_generation(self) -> tuple[DatasetKind, str]:
        """Return the likeliest kind of data for a model that writes no text, and the reason."""
        kind, reason = self.kind()
        if kind is DatasetKind.PAIRS:
            return DatasetKind.SCORED_PAIRS, reason
        if kind not in (DatasetKind.EXAMPLES, DatasetKind.VOTES):
            return kind, reason
        if label := self._label():
            return self._kind_of_label(label)
        if {"anchor", "positive"} <= {*self.given, *self._found(SEARCH_SYNONYMS)}:
            return DatasetKind.EMBEDDING, "this model can learn to find each question's answer"
        raise self._undecided(f"{LABEL_FLAGS}, or {RANKED_FLAGS}")

    def columns(self, kind: DatasetKind) -> dict[str, str]:
        """Return the mapping from our names to the file's, where the two differ."""
        if kind in (DatasetKind.CLASSES, DatasetKind.VALUES):
            guessed = self._labelled_columns()
        elif kind is DatasetKind.EMBEDDING:
            has_positives = "positive" in {*self.given, *self._found(RANKED_SYNONYMS)}
            is_scored = not has_positives and _as_numbers(self._values(self._label() or ""))
            guessed = self._labelled_columns() if is_scored else self._found(SEARCH_SYNONYMS)
            if not is_scored and not {"anchor", "positive"} <= {*self.given, *guessed}:
                raise self._undecided(RANKED_FLAGS)
        elif kind in (DatasetKind.PAIRS, DatasetKind.SCORED_PAIRS):
            guessed = self._found(PAIR_SYNONYMS)
        else:
            is_mapped = self.given.keys() - {"label"}
            guessed = self._other_half() if is_mapped else self._answered_columns(kind)
            guessed |= self._found(VOTE_SYNONYMS) if kind is DatasetKind.VOTES else {}
        taken = set(map(field_name, self.given.values()))
        renamed = {k: x for k, x in guessed.items() if field_name(x) not in (k, *taken)}
        return renamed | dict(self.given)

    @property
    def content(self) -> list[str]:
        """The normalized names of the fields that are not ids, dates, sources and the like."""
        others = (x for x in self.names if not x.startswith("unnamed"))  # which is pandas' index
        return [x for x in others if x in LABEL_NAMES or not is_metadata(x, "text")]

    def _other_half(self) -> dict[str, str]:
        """Return the answer's field if the caller has mapped only the prompt's, or the reverse."""
        found, halves = self._found(SYNONYMS), {"prompt": "instruction", "completion": "output"}
        is_half = len(self.given.keys() & halves.keys()) == 1 and not self.names.keys() & CHATS
        missing = [k for k, x in halves.items() if is_half and x in found and k not in self.names]
        return {name: found[halves[name]] for name in missing}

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

    def _are_votes(self) -> bool:
        values = self._values(self._found(VOTE_SYNONYMS).get("label", ""))
        votes = _parsed(read_vote, values)
        return set(votes) == {True, False}

    def _label(self) -> str | None:
        """Return the field that seems to be a label: by its name, or as one of only two."""
        names, content = self.names, self.content
        if label := self.given.get("label") or names.get("label") or names.get("labels"):
            return label
        usable = LABEL_NAMES if len(content) <= MOST_FIELDS else CLEAR_NAMES
        candidates = [name for name in usable if name in names]
        if len(content) == 2 and not {"instruction", "output"} <= self._found(SYNONYMS).keys():
            candidates += [name for name in reversed(content) if name not in TEXT_NAMES]
        for name in candidates:
            values = self._values(name)
            if _as_numbers(values) or _is_categorical(values, is_named=name in CLASS_NAMES):
                return names[name]
        return None

    def _kind_of_label(self, label: str) -> tuple[DatasetKind, str]:
        values = self._values(label)
        numbers, count = _as_numbers(values), len(set(map(str, values)))
        are_codes = all(x.is_integer() for x in numbers) and field_name(label) not in VALUE_NAMES
        if numbers and not (are_codes and (count <= FEW_VALUES or _is_categorical(values, False))):
            reason = f"{label} holds numbers from {min(numbers):g} to {max(numbers):g}"
            return DatasetKind.VALUES, reason
        reason = f"{label} has {counted(count, 'value')} in {counted(len(values), 'row')}"
        return DatasetKind.CLASSES, reason

    def _labelled_columns(self) -> dict[str, str]:
        def characters(name: str) -> int:
            return sum(len(value) for value in self._values(name) if isinstance(value, str))

        names, label = self.names, self._label()
        others = [name for name in names.values() if field_name(name) != field_name(label or "")]
        if label is None or not others:
            raise self._undecided(LABEL_FLAGS)
        if pair := next((x for x in TWO_TEXTS if {*x} <= names.keys()), None):
            return {"text": names[pair[0]], "text_pair": names[pair[1]], "label": label}
        named = (names[x] for x in TEXT_NAMES if names.get(x) in others)
        text = self.given.get("text") or next(named, max(others, key=characters))
        rest = (x for x in others if field_name(x) in self.content and x != text)
        seconds = [name for name in rest if _is_prose(self._values(name))]
        second = {"text_pair": seconds[0]} if len(seconds) == 1 else {}
        return {"text": text, **second, "label": label}

    def _answered_columns(self, kind: DatasetKind) -> dict[str, str]:
        written, found = self.names.keys(), self._found(SYNONYMS)
        has_answer = "output" in found or not kind.needs_answer
        if CHATS & written or not written:
            used = ["system"]
        elif "instruction" in found and has_answer and "messages" not in found:
            used = ["instruction", "input", "output", "system"]
        elif "messages" in found or ("text" in found and "text" not in written):
            used = ["messages", "system"] if "messages" in found else ["text"]
        elif "instruction" in found and self.content == [field_name(found["instruction"])]:
            advice = "‹template› grpo learns from rewards, and distill from a teacher"
            raise InputError(f"these prompts have no answers; {advice}")
        elif written & set(FIELDS):
            used = []
        else:
            raise self._undecided("‹column› prompt=NAME ‹column› completion=NAME")
        is_pair = "input" not in found and not {"instruction", "history"} & written
        ours_for = {"instruction": "prompt", "output": "completion"} if is_pair else {}
        return {ours_for.get(ours, ours): found[ours] for ours in used if ours in found}

    def _undecided(self, flags: str) -> InputError:
        fields = ", ".join(self.names.values()) or "the fields"
        has_no_header = any(len(name.split()) > LONGEST_NAME for name in self.names.values())
        advice = "; if that is a row, add a header line above it" * has_no_header
        return InputError(f"say which of {fields} to train on: {flags}{advice}")


def _parsed(read: Callable[[object], T], values: Sequence[object]) -> list[T]:
    """Return the values that can be read, if most can. Reading the rows names the others."""
    found = []
    for value in values:
        with suppress(InputError):
            found.append(read(value))
    return found if len(found) >= NEARLY_ALL * len(values) else []


def _as_numbers(values: Sequence[object]) -> list[float]:
    return _parsed(lambda x: read_value(x.replace(",", ".") if type(x) is str else x), values)


def _is_prose(values: Sequence[object]) -> bool:
    """Whether most values are texts of several words, which do not repeat as classes do."""
    texts = [value for value in values if isinstance(value, str) and " " in value.strip()]
    return len(texts) > NEARLY_ALL * len(values) and len(set(texts)) > len(values) / 3


def _is_categorical(values: Sequence[object], is_named: bool) -> bool:
    """Whether values repeat as classes do. Under a name for classes, they need do so less."""
    most = max(FEW_VALUES, len(values) / 2) if is_named else len(values) / 3
    return 1 < len(set(map(str, values))) <= most
