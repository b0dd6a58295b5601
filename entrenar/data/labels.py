"""Choosing the labels that a classifier predicts, and checking the data against them."""

import re
from collections import Counter
from collections.abc import Sequence

from engine.data.dataset import Dataset, LabelUse
from engine.data.labels import Labels, Problem, flag_count, in_order, is_number, spelling_key
from engine.errors import InputError
from engine.events import info, warn
from engine.train.objectives.classify import Classify

SHOWN = 8
MISSING = ("-1", "nan", "n/a", "null")


def chosen_labels(
    names: Sequence[str] | None, is_multiple: bool | None, train: Dataset, inherited: Labels | None
) -> Labels:
    """Return the labels that are named, or else those of an existing head, or else the data's."""
    used = [use.label for use in train.labels]
    if is_multiple is None:
        was_multiple = inherited is not None and inherited.problem is Problem.SEVERAL
        is_multiple = was_multiple or any(isinstance(label, list) for label in used)
    problem = Problem.SEVERAL if is_multiple else Problem.ONE
    found = in_order(_usual_spellings(train.labels))
    if flags := flag_count(used):
        found = Labels.numbered(problem, flags).names
    if inherited and (not inherited.is_numbered or set(found) <= set(inherited.names)):
        found = inherited.names
    labels = Labels(problem, tuple(names or found))
    if len(labels.names) < 2:
        raise InputError("the training data has fewer than two different labels")
    return labels


def _usual_spellings(uses: Sequence[LabelUse]) -> list[str]:
    """Return the name of each class as most rows spell it, or else as the first does."""
    rows = Counter[str]()
    for use in uses:
        rows.update(dict.fromkeys(_names(use.label), use.rows))
    return list({spelling_key(name): name for name, _ in rows.most_common()[::-1]}.values())


def require_same_head(labels: Labels | None, inherited: Labels | None) -> None:
    """Refuse labels that differ from an existing head's, unless its outputs have no names."""
    if inherited is None:
        return
    if labels is None:
        start = "this run would start from a classifier or a regressor"
        raise InputError(f"{start}, which writes no text and gives no vectors")
    is_open = inherited.is_numbered and len(inherited.names) == len(labels.names)
    if labels.names != inherited.names and not is_open:
        theirs, ours = describe_labels(inherited), describe_labels(labels)
        raise InputError(f"the starting head predicts {theirs}, not {ours}")


def classification(labels: Labels, datasets: Sequence[Dataset]) -> Classify:
    """Return the objective for these classes, after checking every label in the data."""
    uses = [use for dataset in datasets for use in dataset.labels]
    as_flags = _are_flags(labels, uses)
    for label, _, file, line in uses:
        try:
            labels.target(label, as_flags)
        except InputError as error:
            raise InputError(error.message, file, line) from None
    return Classify(labels, as_flags)


def _are_flags(labels: Labels, uses: Sequence[LabelUse]) -> bool:
    """Whether labels are multi-hot vectors. [0, 1] and [1, 0] could be class indices as well."""
    count = flag_count([use.label for use in uses])
    has_repeats = any(len({*use.label}) < len(use.label) for use in uses)
    return count is not None and (has_repeats or count == len(labels.names))


def first_index_label(labels: Labels, datasets: Sequence[Dataset]) -> LabelUse | None:
    """Return the first label that is a class index, where the classes have names."""
    uses, known = [use for dataset in datasets for use in dataset.labels], set(labels.names)
    if _are_flags(labels, uses):
        return None
    return next((x for x in uses if any(map(is_number, {*_names(x.label)} - known))), None)


def describe_labels(labels: Labels, train: Dataset | None = None) -> str:
    """Describe the labels, with each class's number of rows if `train` is given."""
    if labels.problem is Problem.VALUE:
        return "a number"
    uses, rows = train.labels if train else [], Counter[str]()
    for use in () if _are_flags(labels, uses) else uses:
        rows.update(dict.fromkeys(map(labels.name_of, _names(use.label)), use.rows))
    names = [f"{name} ({rows[name]:,})" if rows[name] else name for name in labels.names[:SHOWN]]
    if len(labels.names) > SHOWN:
        names.append(f"and {len(labels.names) - SHOWN:,} more")
    return f"{'one' if labels.problem is Problem.ONE else 'any'} of {', '.join(names)}"


def report_labels(labels: Labels, train: Dataset) -> None:
    """Log a classifier's labels, and warn of any sign that they are not what the user meant."""
    info(f"labels {describe_labels(labels, train)}")
    if labels.problem is Problem.ONE and len(labels.names) > max(SHOWN, len(train.distinct) / 2):
        warn(f"there are {len(labels.names):,} labels, most of one row; is it task: regress?")
    parts = Counter(part for name in labels.names for part in _parts(name))
    for name in labels.names:
        if len(_parts(name)) > 1 and any(parts[part] > 1 for part in _parts(name)):
            warn(f"'{name}' is taken as one label; write several as a list")
            break
    if missing := [name for name in labels.names if name.lower() in MISSING]:
        warn(f"'{missing[0]}' is taken as a class; leave out any rows that have no label")


def _parts(name: str) -> list[str]:
    return re.split(r"\s*[,;|]\s*", name)


def _names(label: str | list[str]) -> list[str]:
    return label if isinstance(label, list) else [label]
