"""The translation of one configuration into a recipe, which accounts for each of its keys."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from engine.data.formats.dialects import KEY_NAMES, ROLE_NAMES
from engine.errors import InputError
from engine.formats.tokenizer import TokenizerFolder
from engine.models.config import ModelConfig
from entrenar.importers.config import ForeignConfig
from entrenar.importers.table import Table
from entrenar.recipe.draft import Draft, Key
from entrenar.recipe.loading import load_recipe
from entrenar.recipe.origins import Override
from entrenar.recipe.schema import Recipe
from entrenar.tasks import TASKS

# These are written even at our own default, which for some of them depends on the model.
ALWAYS_WRITTEN = ("task.name", "lora.rank", "training.epochs", "training.batch_size")


class Tool(NamedTuple):
    """How one tool's configuration is translated: by its rules, in order, and then by its table."""

    name: str
    table: Table
    rules: Sequence[Callable[["Conversion"], None]]


@dataclass
class Conversion:
    """A recipe that is being translated, and the verdict on each key that it leaves out."""

    tool: Tool
    config: ForeignConfig
    draft: Draft
    asked_model: str | None = None  # by the caller, in place of the configuration's
    asked_task: str | None = None
    model: ModelConfig | None = None  # None if it cannot be opened from here
    tokenizer: TokenizerFolder | None = None
    verdicts: dict[str, tuple[str, str]] = field(default_factory=dict)  # each with its reason
    origins: dict[str, Sequence[str]] = field(default_factory=dict)  # of each key of the recipe
    carried: set[str] = field(default_factory=set)  # into a part of a value, such as a source

    def run(self) -> None:
        self.config.defaults |= self.tool.table.defaults
        for rule in self.tool.rules:
            rule(self)
        for theirs, ours in self.tool.table.renamed.items():
            if (value := self.config.raw(theirs)) is not None and self._may_have(ours):
                self.put(ours, value, theirs)
        settled = self.carried.union(self.verdicts, *self.origins.values())
        self.verdicts |= {key: self._verdict_of_table(key) for key in self._remaining("", settled)}
        if not self.listed("unsupported"):
            self._require_valid()

    @property
    def task(self) -> str:
        return str(self.value("task.name") or "sft")

    def value(self, ours: str) -> Any:
        return self.draft.keys[ours].value if ours in self.draft.keys else None

    def put(self, ours: str, value: Any, *theirs: str, why: str = "") -> None:
        """Set a key of the recipe, unless it only restates our default and nobody asked for it."""
        given = list(filter(self.config.is_given, theirs))
        is_asked = ours in ALWAYS_WRITTEN or any(map(self.config.matters, given))
        if is_asked or value != _defaults(self.task).get(ours):
            comment = "; ".join(filter(None, (", ".join(given), why)))
            self.draft.keys[ours] = Key(value, comment or f"{self.tool.name}'s default")
            self.origins[ours] = given

    def ignore(self, key: str, reason: str) -> None:
        if key in self.config.values:
            self.verdicts.setdefault(key, ("ignored", reason))

    def change(self, key: str, reason: str) -> None:
        """List a key, or its default, for which the recipe does something close."""
        verdict, earlier = self.verdicts.get(key, ("", ""))
        if verdict != "unsupported" and reason not in earlier:
            self.verdicts[key] = "changed", f"{earlier}; " * (verdict == "changed") + reason

    def refuse(self, key: str, reason: str) -> None:
        self.verdicts[key] = "unsupported", reason

    def listed(self, verdict: str) -> dict[str, str]:
        """Return the keys that have a verdict, with their reasons, in the file's order."""
        places = {key: place for place, key in enumerate(self.config.values)}
        keys = sorted(self.verdicts, key=lambda key: places.get(key, len(places)))
        return {key: self.verdicts[key][1] for key in keys if self.verdicts[key][0] == verdict}

    def _may_have(self, ours: str) -> bool:
        """Return whether a key can be set beside the task and the kind of training."""
        if ours.startswith("lora.") and self.value("lora") is False:
            return False
        if ours.startswith("lora.") and self.value("lora.init_from"):  # which decides its shape
            return ours == "lora.lr_ratio"
        return ours in _defaults(self.task)

    def _remaining(self, parent: str, settled: set[str]) -> Iterator[str]:
        """Yield the keys that are not accounted for. A section of unknown keys counts as one."""
        known = [*settled, *self.config.asked, *self.tool.table.known_keys()]
        for key in (x for x in self.config.children[parent] if x not in settled):
            if self.config.children[key] and any(x.startswith(f"{key}.") for x in known):
                yield from self._remaining(key, settled)
            else:
                yield key

    def _verdict_of_table(self, key: str) -> tuple[str, str]:
        (name, table, _), config = self.tool, self.config
        verdict, reason = table.verdict(key)
        if verdict != "ignored" and not config.is_set(key):
            return "ignored", "it is the default" if config.values[key] else "it is empty or off"
        if verdict:
            return verdict, reason
        if key in (*config.asked, *config.defaults, *table.conditional):
            return "ignored", f"beside the other keys, it has no effect in {name} either"
        nearest = difflib.get_close_matches(key, [*table.known_keys(), *config.asked], 1, 0.8)
        hint = f"; did you mean '{nearest[0]}'?" if nearest else ""
        return "unsupported", f"entrenar knows no such key of {name}'s{hint}"

    def _require_valid(self) -> None:
        """Check the recipe's values, and blame the key that a wrong one came from."""
        names = {ours: ", ".join(theirs) or ours for ours, theirs in self.origins.items()}
        overrides = [Override(ours, x.value, names[ours]) for ours, x in self.draft.keys.items()]
        try:
            load_recipe({}, overrides)
        except InputError as error:
            keys, _, problem = error.message.partition(": ")
            key = keys.split(", ")[0]
            raise self.config.error(key, f"cannot be converted: {problem}") from None


class Section(NamedTuple):
    """A mapping in a configuration, such as a data set's. What is read from it is translated."""

    conversion: Conversion
    path: str = ""  # empty for the top level

    def key(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def text(self, name: str) -> str:
        return self.conversion.config.text(self._carried(name))

    def whole(self, name: str) -> int:
        return self.conversion.config.whole(self._carried(name))

    def names(self, name: str) -> list[str]:
        return self.conversion.config.names(self._carried(name))

    def keys_of(self, name: str) -> list[str]:
        """Return the names in a mapping within this one."""
        prefix = f"{self.key(name)}."
        return [
            x.removeprefix(prefix) for x in self.conversion.config.children.get(prefix[:-1], ())
        ]

    def require_known(self, name: str, ours: str) -> None:
        """Refuse a name for a message's key or role that would be read as another here."""
        for theirs in map(str.lower, self.names(name)):
            if (KEY_NAMES | ROLE_NAMES).get(theirs, theirs) != ours:
                self.refuse(name, f"'{theirs}' is not read as {ours}; rename it in the file")

    def change(self, name: str, reason: str) -> None:
        self.conversion.change(self.key(name), reason)

    def refuse(self, name: str, reason: str) -> None:
        self.conversion.refuse(self.key(name), reason)

    def _carried(self, name: str) -> str:
        self.conversion.carried.add(key := self.key(name))
        return key


@cache
def _defaults(task: str) -> dict[str, Any]:
    """Return every dotted key that a recipe for a task can have, with its default."""
    recipe = Recipe.model_validate({"model": {"path": "-"}, "data": {"train": "-"}})
    document = recipe.model_copy(update={"task": TASKS[task]()}).model_dump()
    sections = {name: x for name, x in document.items() if isinstance(x, dict)}
    return document | {f"{name}.{k}": x for name, keys in sections.items() for k, x in keys.items()}
