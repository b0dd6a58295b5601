"""Converting a configuration of another tool."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from entrenar.recipe.loading import flattened, load_recipe


class Converted(NamedTuple):
    """A conversion's status, its recipe with every default, and its lists of keys."""

    status: int
    recipe: dict  # by dotted keys
    ignored: dict
    changed: dict
    unsupported: dict

    def has(self, **sections):
        """Asserts values, given by section."""
        expected = flattened(sections)
        assert self.status == 0, self.unsupported
        assert {key: self.recipe[key] for key in expected} == expected
        return True


@pytest.fixture
def convert(entrenar, hub_server):
    """Writes config.yaml, and converts it to recipe.yaml. The Hub is a stand-in."""

    def run(config, *flags):
        Path("config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        outcome = entrenar("init", "--from", "config.yaml", "--overwrite", "--json", *flags)
        result = json.loads(outcome.out)
        assert "unsupported" in result, result
        verdicts = ("ignored", "changed", "unsupported")
        lists = [{x["key"]: x["reason"] for x in result[name]} for name in verdicts]
        assert (outcome.status == 2) == bool(lists[-1]) == (result["output"] is None)
        recipe = (
            flattened(load_recipe("recipe.yaml").recipe.model_dump()) if result["output"] else {}
        )
        return Converted(outcome.status, recipe, *lists)

    return run
