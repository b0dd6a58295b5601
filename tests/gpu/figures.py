"""The figures that a stage's processes hand to the summary, through a file that outlasts them."""

import json
import os

VARIABLE = "ENTRENAR_FIGURES"


def record(name, value):
    """A later value replaces an earlier one of its name. Outside a stage, this does nothing."""
    if path := os.environ.get(VARIABLE):
        with open(path, "a") as file:
            file.write(json.dumps([name, value]) + "\n")


def read(path):
    *whole_lines, _ = path.read_text().split("\n")
    return dict(map(json.loads, whole_lines))
