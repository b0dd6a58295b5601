"""report.html, as a browser shows it."""

import json
from pathlib import Path

import numpy as np
import pytest

from entrenar.pages.charts import MOST_POINTS, chart
from tests.support.browser import MARKUP, in_chromium
from tests.support.runs import metrics, summary


@pytest.mark.slow
def test_the_report(entrenar, recipe, tiny, tmp_path):
    rows = [
        {"prompt": f"red {MARKUP}", "completion": "dog <b>"},
        {"prompt": "blue", "completion": "7"},
    ]
    training, gates = (
        {"max_steps": 120, "eval_every": 40},
        {"eval_loss": {"max": 0}, "steps": {"min": 1}},
    )
    job = recipe(rows, data={"val": "rows.jsonl", "system": MARKUP}, training=training, gates=gates)
    run = Path("<i>run")
    assert entrenar("train", job, "-o", run, "--lr", 0.01).status == 3
    page = in_chromium(run / "report.html", tmp_path / "profile")

    assert page.all("title")[0]["text"].startswith("<i>run")
    texts = {x.get("class"): x["text"].strip() for x in reversed(page.all("pre"))}
    assert f"red {MARKUP}" in texts[None]
    assert texts["expected"] == texts["after"] == "dog <b>"
    asked = ("generate", tiny, rows[0]["prompt"], "--system", MARKUP, "--max-new-tokens", 16)
    (sample, _) = json.loads((run / "state.json").read_text())["samples"]
    assert sample["before"] == entrenar.json(*asked)["text"] != sample["after"]

    assert [(x[0], x[-1]) for x in page.table("gates")] == [
        ("eval_loss", "failed"),
        ("steps", "passed"),
    ]
    ((metric, before, after, *_),) = page.table("baseline")
    found = summary(run)
    assert (metric, before, after) == (
        "eval_loss",
        f"{found['baseline'][metric]:.4f}",
        f"{found[metric]:.4f}",
    )
    assert sum(x["text"].startswith("rows.jsonl:") for x in page.all("dt")) == 2  # the worst rows
    assert "activations" in [x["text"] for x in page.all("th")]
    series = ("loss", "eval_loss", "lr", "grad_norm", "seconds")
    for line, key in zip(page.all("polyline"), series, strict=True):
        heights = [-float(point.split(",")[1]) for point in line["points"].split()]
        values = [
            x["tokens"] / x[key] if key == "seconds" else x[key] for x in metrics(run) if key in x
        ]
        if key == "seconds":
            values = np.delete(values, [40, 80])  # those include an evaluation
        if key != "eval_loss":  # which is drawn to the scale of the loss before it
            fit = np.polyfit(values, heights, 1)
            assert fit[0] * np.ptp(values) > 10, key  # a flat line, or one upside down, fits too
        np.testing.assert_allclose(np.polyval(fit, values), heights, atol=0.1)


@pytest.mark.parametrize("values", [[0.0], [1e-9, 1e-9], [-3.0, 1e30], list(range(5000))])
def test_any_series_fits_its_chart(values):
    drawn = chart("", {"": list(enumerate(values, 1))})
    points = np.array(drawn.lines[0].points)
    assert len(points) == min(len(values), MOST_POINTS)
    assert ((points > 0) & (points < (480, 216))).all()
    assert 2 <= len(drawn.y_ticks) <= 8
