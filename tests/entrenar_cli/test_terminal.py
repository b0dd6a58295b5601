"""Users' text stays text in what the commands print."""

import os
import subprocess

import pytest

from tests.support.runs import COMMAND


def test_an_encoding_that_lacks_characters(recipe):
    job = recipe([{"prompt": "é 猫", "completion": "cat"}])
    variables = os.environ | {"PYTHONIOENCODING": "latin-1"}
    shown = subprocess.check_output([*COMMAND, "validate", job, "--show=1"], env=variables)
    assert b"\xe9 \\u732b" in shown


@pytest.mark.parametrize("line_break", ["\n  ", "\u2028"])
def test_a_label_forges_no_line(entrenar, recipe, line_break):
    label = f"a{line_break}error: made up"
    rows = [{"text": "red", "label": x} for x in (label, label + ".", "b")]
    outcomes = [
        entrenar("train", recipe(rows, task="classify")),
        entrenar("inspect", "runs/job"),
        entrenar("validate", recipe(rows, task={"name": "classify", "labels": ["b", "c"]})),
    ]
    assert [x.status for x in outcomes] == [0, 0, 2]
    for _, out, err in outcomes:
        assert "made up" in out + err
        assert not any(x.strip().startswith("error: made") for x in (out + err).splitlines())


@pytest.mark.parametrize(
    ("line_break", "cause"), [("\n  ", "should be a path"), ("\u2028", "made up")]
)
def test_a_path_forges_no_line(entrenar, recipe, line_break, cause):
    status, _, err = entrenar("validate", recipe(data={"train": f"a{line_break}error: made up"}))
    assert (status, cause in err) == (2, True), err
    assert not any(x.strip().startswith("error: made") for x in err.splitlines())


def test_an_argument_is_named_as_its_flag_and_quoted_text_is_left_alone(entrenar, recipe, tiny):
    rows = [{"messages": [{"role": "`system` ‹ami›", "content": "a"}]}]
    assert "`system` ‹ami›" in entrenar.refusal("validate", recipe(rows))["message"]
    error = entrenar.refusal("quantize", tiny, "-o", "a.gguf", "--max-kl", 1)
    assert error["message"] == "--max-kl has no effect without --eval"
