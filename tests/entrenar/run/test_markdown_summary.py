"""summary.md, as a Markdown renderer shows it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.markdown import rendered, tables
from tests.support.runs import summary, weights

pytestmark = pytest.mark.slow

PAGE = Path("runs/job/summary.md")
MARKUP = "``a` | b\\|c <img src=x> [d](e) **f** @g &amp;`"


def test_it_has_the_comparison_the_test_rows_and_the_gates(entrenar, recipe):
    gates = {"eval_loss": {"better_than": "baseline", "by": 100}, "steps": {"min": 2}}
    job = recipe(data={"val": "rows.jsonl", "test": "rows.jsonl"}, gates=gates)
    assert entrenar("train", job).status == 3
    page, result = rendered(PAGE), summary("runs/job")
    before, after = result["baseline"]["eval_loss"], result["eval_loss"]
    comparison, test, gates = tables(page)
    assert page.findtext("h2") == "Completed after 2 steps, but a gate failed"
    assert comparison[1][:3] == ["eval_loss", f"{before:.4f}", f"{after:.4f}"]
    assert float(comparison[1][3]) == pytest.approx(after - before, rel=1e-3)
    assert test[1:] == [[name, f"{x:.4g}"] for name, x in result["test"].items()]
    assert gates[1:] == [
        ["eval_loss", f"{after:.4g}", "", "", f"{before:.4g} of baseline, by 100", "failed"],
        ["steps", "2", "2", "", "", "passed"],
    ]
    warnings = [f"Warning: {warning}" for warning in result["warnings"]]
    assert ["".join(x.itertext()) for x in page.iter("li")] == warnings != []


def test_a_users_text_stays_text(entrenar, recipe, tiny):
    other = shutil.copytree(tiny, Path(MARKUP).absolute())
    Path("checks.py").write_text("def __length__(predictions, references):\n    return [1] * 10")
    job = recipe(
        data={"val": "rows.jsonl"},
        eval={"metrics": ["checks.py:__length__"], "max_new_tokens": 1},
        gates={"eval_loss": {"better_than": str(other), "by": -100}},
    )
    entrenar.json("train", job)
    state = json.loads((file := PAGE.with_name("state.json")).read_text())
    file.write_text(json.dumps(state | {"warnings": ["a\n\n# b\r\r# c"]}))
    entrenar.json("train", job, "--resume")
    comparison, gates = tables(page := rendered(PAGE))
    assert "__length__" in [row[0] for row in comparison]
    assert gates[1][4].endswith(f" of {MARKUP}, by -100")
    assert gates[1][5] == "passed"
    assert page.findtext("ul/li/code") == r"a\n\n# b\x0d\x0d# c"
    structure = {"body", "h2", "table", "thead", "tbody", "tr", "th", "td", "ul", "li"}
    assert {element.tag for element in page.iter()} - structure == {"code"}


def test_if_changed_writes_it_for_a_run_that_has_none(entrenar, recipe):
    entrenar.json("train", job := recipe())
    trained, text = weights("runs/job"), PAGE.read_text()
    PAGE.unlink()
    entrenar.json("train", job, "--if-changed")
    assert (weights("runs/job"), PAGE.read_text()) == (trained, text)
