"""The parameters of a mergekit configuration: numbers, gradients over layers, and filters."""

from collections.abc import Collection, Iterator

from engine.errors import suggestion
from engine.events import warn
from engine.formats.experts import GATE_UP
from engine.merge.methods import LARGEST, METHODS, SWITCHES
from engine.merge.plan import Parameters, Rule
from entrenar.recipe.yaml_entry import Entry

# Published configurations often hold these where they do nothing, and mergekit ignores them there.
PARAMETERS = {
    *(name for method in METHODS.values() for name in (*method.own, *method.shared)),
    *("int8_mask", "embed_slerp", "random_seed", "gamma", "epsilon", "select_topk"),
    *("nuslerp_flatten", "nuslerp_row_wise", "normalize_weights", "max_iter", "tol", "eps"),
}


class ParameterReader:
    """A reader of one method's parameters, wherever in a configuration they stand."""

    def __init__(self, method: str):
        self.name, self.method = method, METHODS[method]
        self.taken = [*self.method.own, *self.method.shared]
        self._filters: list[list[tuple[str, Entry]]] = []  # those of each parameter, in order

    def read(self, entry: Entry, shared: bool) -> Parameters:
        """Read the parameters of one model or, if `shared`, those of all."""
        if not entry:
            return {}
        if not isinstance(entry.value, dict):
            raise entry.expected("a mapping")
        for name in entry.value:
            if name in self.method.shared and not shared:
                raise entry[name].error(f"{name} cannot be set for one model; move it to the top")
            if name not in PARAMETERS:
                takes = ", ".join(self.taken)
                raise entry[name].error(f"{self.name} has no parameter '{name}'; it takes {takes}")
        self.ignore(entry, PARAMETERS)
        return {name: list(self._rules(name, entry[name])) for name in self.taken if entry[name]}

    def ignore(self, section: Entry, keys: Collection[str]) -> None:
        """Warn of each of these keys that the section has and the method does not take."""
        for key in section.value:
            if key in keys and key not in self.taken:
                warn(str(section[key].error(f"{key} has no effect with {self.name}")))

    def check_filters(self, tensors: Collection[str]) -> None:
        """Refuse a filter that is not the first to match any tensor, as it has no effect."""
        words = {word for name in tensors for word in name.split(".") if not word.isdigit()}
        for filters in self._filters:
            left = tensors
            for text, entry in filters:
                if any(_splits_experts(text, name) for name in tensors):
                    problem = f"the experts' gate_proj and up_proj are merged as one, {GATE_UP}"
                    raise entry.error(f"{problem}, so the filter '{text}' cannot tell them apart")
                if not any(text in name for name in tensors):
                    hint = suggestion(text, words)
                    raise entry.error(f"the filter '{text}' matches no tensor; {hint}")
                if text and not any(text in name for name in left):
                    problem = f"the rules above take every tensor that the filter '{text}' matches"
                    raise entry.error(f"{problem}; move it up")
                left = [name for name in left if text not in name]

    def _rules(self, name: str, entry: Entry) -> Iterator[Rule]:
        items = entry.items() if isinstance(entry.value, list) else [entry]
        if not isinstance(items[0].value, dict):
            yield Rule(_values(name, entry))
            return
        self._filters.append([])
        for item in items:
            named = item.section(("filter", "value"))["filter"]
            text = named.text() if named and named.value != "*" else ""
            self._filters[-1].append((text, named))
            yield Rule(_values(name, item["value"]), text)


def _splits_experts(text: str, name: str) -> bool:
    gate, up = (name.replace(f".experts.{GATE_UP}", f".experts.{x}_proj") for x in ("gate", "up"))
    return (text in gate) != (text in up)


def _values(name: str, entry: Entry) -> list[float]:
    if name in SWITCHES:
        if entry.value not in (False, True):
            raise entry.expected("true or false")
        return [float(entry.value)]
    items = entry.items() if isinstance(entry.value, list) else [entry]
    for item in items:
        if type(item.value) not in (int, float) or not abs(item.value) < LARGEST:
            raise item.expected("a number")
        if name == "density" and not 0 <= item.value <= 1:
            raise item.expected("from 0 to 1")
    return [float(item.value) for item in items]
