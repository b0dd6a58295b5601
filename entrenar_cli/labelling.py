"""Which labels a head predicts, and whether the data's fit them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from engine.data.dataset import Dataset
from engine.data.labels import Labels, Problem, flag_count, in_order
from engine.errors import InputError
from engine.train.objectives.classify import Classify
from engine.train.objectives.prediction import Prediction
from engine.train.objectives.regress import Regress

SHOWN = 8


def chosen_labels(
    names: Sequence[str] | None, is_multiple: bool | None, train: Dataset, inherited: Labels | None
) -> Labels:
    """Those that are named; or those that the head has already; or else those in the data."""
    used = [use.label for use in train.labels]
    if is_multiple is None:
        was_multiple = inherited is not None and inherited.problem is Problem.SEVERAL
        is_multiple = was_multiple or any(isinstance(label, list) for label in used)
    problem = Problem.SEVERAL if is_multiple else Problem.ONE
    found = in_order({name for label in used for name in _names(label)})
    if flags := flag_count(used):
        found = Labels.numbered(problem, flags).names
    if inherited and (not inherited.is_numbered or set(found) <= set(inherited.names)):
        found = inherited.names
    labels = Labels(problem, tuple(names or found))
    if len(labels.names) < 2:
        raise InputError("the training data has fewer than two different labels")
    return labels


def require_same_head(labels: Labels | None, inherited: Labels | None) -> None:
    """A head whose outputs have no names may be given any."""
    if inherited is None:
        return
    if labels is None:
        raise InputError(
            "this run would start from a classifier or a regressor, which writes no text"
        )
    is_open = inherited.is_numbered and len(inherited.names) == len(labels.names)
    if labels.names != inherited.names and not is_open:
        raise InputError(
            f"the starting head predicts {described(inherited)}, not {described(labels)}"
        )


def prediction(labels: Labels, datasets: Sequence[Dataset], loss: str) -> Prediction:
    if labels.problem is Problem.VALUE:
        return Regress(labels, loss)
    uses = [use for dataset in datasets for use in dataset.labels]
    count = flag_count([use.label for use in uses])
    as_flags = labels.problem is Problem.SEVERAL and count == len(labels.names)
    for label, _, file, line in uses:
        try:
            labels.target(label, as_flags)
            if count and not as_flags and len(set(label)) < count:
                raise InputError(
                    f"the label has {count} flags, and there are {len(labels.names)} labels"
                )
        except InputError as error:
            raise InputError(error.message, file, line) from None
    return Classify(labels, as_flags)


def described(labels: Labels) -> str:
    if labels.problem is Problem.VALUE:
        return "a number"
    names = ", ".join(labels.names[:SHOWN]) + f" and {len(labels.names) - SHOWN:,} more" * (
        len(labels.names) > SHOWN
    )
    return f"{'one' if labels.problem is Problem.ONE else 'any'} of {names}"


def doubts(labels: Labels, train: Dataset) -> Iterator[str]:
    spellings = Counter(name.casefold() for name in labels.names)
    if alike := [name for name in labels.names if spellings[name.casefold()] > 1]:
        yield f"these labels differ only in case, and are taken as different: {', '.join(alike)}"
    if labels.problem is Problem.ONE and len(labels.names) > max(SHOWN, len(train.distinct) / 2):
        yield f"there are {len(labels.names):,} labels, most of one row; is it task: regress?"
    if joined := [
        name
        for name in labels.names
        if {*name.replace(";", ",").split(",")} - {name} & {*labels.names}
    ]:
        yield f"'{joined[0]}' is taken as one label; write several as a list"


def _names(label: str | list[str]) -> list[str]:
    return label if isinstance(label, list) else [label]
