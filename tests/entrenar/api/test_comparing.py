"""What eval and compare score, on which rows, and their gates and error analysis."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import entrenar as api
from tests.support import models, tasks
from tests.support.browser import MARKUP, in_chromium
from tests.support.runs import summary

METRICS = """
def length(predictions, references, weight_of_row):
    return [len(x) * n for x, n in zip(predictions, weight_of_row)]

def everything(predictions, references, **columns):
    return [x == y for x, y in zip(references, columns["completion"])]

def too_few(predictions, references):
    return [1]

def raising(predictions, references):
    return 1 / 0

def asking(predictions, references, missing):
    return []
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny):
    """A run that holds out some rows, two of which have markup."""
    folder = tmp_path_factory.mktemp("trained")
    rows = [{"prompt": f"{n} {MARKUP * (n % 2)}", "completion": f"<b>{n % 3}"} for n in range(24)]
    data = {"train": str(models.write_rows(folder / "rows.jsonl", rows)), "val": 6, "system": "red"}
    training = {"epochs": 10, "save_every": 10, "keep": 3}
    recipe = {"model": str(tiny), "data": data, "training": training, "device": "cpu"}
    recipe |= {"eval": {"metrics": "token_f1", "max_new_tokens": 8}, "export": "q8_0"}
    api.train(recipe, folder / "run", lr=0.01)
    return folder / "run"


def test_without_data_the_rows_and_metrics_are_the_runs(entrenar, trained, tiny):
    expected, found = summary(trained), entrenar.json("eval", trained)
    assert (found["rows"], found["token_f1"]) == (6, expected["token_f1"])
    assert found["loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)
    base = entrenar.json("eval", tiny, "--recipe", trained / "recipe.yaml")
    assert base["loss"] == pytest.approx(expected["baseline"]["eval_loss"], rel=1e-5)
    assert entrenar.json("eval", trained, "--system", "blue")["loss"] != pytest.approx(
        found["loss"]
    )
    assert entrenar.json("eval", trained / "adapter") == found
    assert "--data" in entrenar.refusal("eval", tiny)["message"]


def test_rows_that_a_run_may_have_trained_on_are_refused(entrenar, trained):
    copy = shutil.copytree(trained.parent, trained.parent.with_name("trained-copy"))
    lines = (copy / "rows.jsonl").read_text().splitlines()
    (copy / "rows.jsonl").write_text("\n".join(lines[5:]))
    assert "may have trained on" in entrenar.refusal("eval", copy / "run")["message"]


@pytest.mark.slow
def test_compare_scores_every_kind_of_model_as_eval_does(entrenar, trained, tiny, tmp_path):
    names = [tiny, trained / "checkpoints/step-10", trained / "model-q8_0.gguf", trained]
    found = entrenar.json("compare", *names, "-o", "page.html")
    first, *others = found["models"]
    assert first["differences"] == {}
    for name, model in zip(names[1:], others, strict=True):
        alone = entrenar.json("eval", name, "--recipe", trained / "recipe.yaml")
        assert model["metrics"] == {metric: alone[metric] for metric in model["metrics"]}
        loss = model["differences"]["loss"]
        assert (
            loss["low"]
            < loss["value"]
            == alone["loss"] - first["metrics"]["loss"]
            < loss["high"]
            < 0
        )
    assert loss == pytest.approx(summary(trained)["differences"]["eval_loss"], rel=1e-4)
    page = in_chromium(Path("page.html"), tmp_path / "profile")
    assert [row[-1] for row in page.table("metrics")[:4]] == ["", "better", "better", "better"]
    texts = [x["text"] for x in page.all("pre")]
    assert (len(page.all("article")), any(MARKUP in text for text in texts)) == (6, True)


def test_losses_over_other_tokens_are_not_compared(entrenar, tiny, tmp_path):
    other = models.save_model(tmp_path / "other", template=models.CHATML.replace("}}<|", "}} x<|"))
    data = models.write_rows(Path("a.jsonl"), models.conversations(3))
    outcome = entrenar(
        "compare", tiny, other, "--data", data, "--generate", "--max-new-tokens=2", "--json"
    )
    assert list(json.loads(outcome.out)["models"][1]["differences"]) == ["exact_match"]
    assert "do not compare" in outcome.err
    alike = entrenar.json("compare", tiny, other, "--data", data, "--chat-template", "chatml")
    assert alike["models"][1]["differences"]["loss"] == {"value": 0, "low": 0, "high": 0}


def test_eval_applies_gates(entrenar, trained, recipe, tiny):
    loss = entrenar.json("eval", trained)["loss"]
    statuses = [entrenar("eval", trained, f"--gate=loss{x}{loss!r}").status for x in ("<=", "<")]
    assert statuses == [0, 3]
    found = entrenar.json("eval", trained, "--gate", "chrf >= 0", "--gate", "eval_loss<9")
    assert (found["gates"]["chrf"]["value"], found["gates"]["eval_loss"]["passed"]) == (
        found["chrf"],
        True,
    )
    for gate, words in [
        ("loss=1", "expected"),
        ("accuracy>0", "not measured"),
        ("chrf>50", "fraction"),
    ]:
        assert words in entrenar.refusal("eval", trained, "--gate", gate)["message"]
    gates = {"eval_loss": {"better_than": "baseline"}, "steps": {"max": 0}}
    job = recipe(data={"train": str(trained.parent / "rows.jsonl"), "val": 6}, gates=gates)
    outcomes = [
        entrenar("eval", x, "--recipe", job, "--gate=eval_loss<99") for x in (trained, tiny)
    ]
    assert [(x.status, "only train can apply" in x.err) for x in outcomes] == [(0, True), (3, True)]


def test_a_users_metric(entrenar, tiny, saying):
    rows = [{"prompt": "a", "completion": f"b{n}", "weight_of_row": n} for n in (1, 2)]
    Path("m.py").write_text(METRICS)
    scoring = "eval", tiny, "--data", models.write_rows(Path("a.jsonl"), rows), "--limit", 1
    saying("red")
    found = entrenar.json(*scoring, "--metric", "m.py:length", "--metric", "m.py:everything")
    assert (found["length"], found["everything"]) == (3, 1)
    failures = [
        ("raising", 1, "ZeroDivisionError"),
        ("asking", 2, "'missing'"),
        ("lenth", 2, "length"),
    ]
    for name, status, words in failures:
        error = entrenar.refusal(*scoring, "--metric", f"m.py:{name}", status=status)
        assert (words in error["message"], Path(error["file"]).name) == (True, "m.py")
    assert (
        "each of the 2 rows"
        in entrenar.refusal(*scoring[:4], "--metric=m.py:too_few", "--max-new-tokens=1", status=1)[
            "message"
        ]
    )


@pytest.mark.parametrize(
    ("row", "flags", "words"),
    [
        ({"text": "red"}, ["--generate"], "one text"),
        ({"prompt": "a", "completion": "b"}, ["--generate", "--extract=(#)"], "finds nothing"),
        ({"prompt": "a", "completion": "b"}, ["--metric=json_match"], "answers in JSON"),
    ],
)
def test_a_row_that_a_metric_cannot_score_is_named(entrenar, tiny, row, flags, words):
    data = models.write_rows(Path("a.jsonl"), [{"prompt": "a", "completion": '"#"'}, row])
    error = entrenar.refusal("eval", tiny, "--data", data, *flags)
    assert (words in error["message"], error["line"]) == (True, 2)


@pytest.mark.slow
def test_a_classifiers_errors_are_those_of_scikit_learn(entrenar, recipe, tiny, tmp_path):
    from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

    rows = tasks.labelled(40, lambda text: tasks.one_class(text).replace("bee", MARKUP))
    Path("m.py").write_text(
        "def right(predictions, references): return map(str.__eq__, predictions, references)"
    )
    job = recipe(rows, task="classify", data={"val": "rows.jsonl"}, eval={"metrics": "m.py:right"})
    run = entrenar.json("train", job, "--lr", 0.02)
    found = entrenar.json("eval", "runs/job", "-o", "scores.csv")
    assert run["right"] == run["accuracy"] == found["accuracy"]
    compared = entrenar.json("compare", tiny, "runs/job", "--data", "rows.jsonl")["models"]
    assert compared[0]["metrics"]["accuracy"] == run["baseline"]["accuracy"]
    entrenar.json("generate", "runs/job", "--data", "rows.jsonl", "-o", "out.json")
    answers, true = json.loads(Path("out.json").read_text()), [row["label"] for row in rows]
    predicted, names = (
        [max(x["probabilities"], key=x["probabilities"].get) for x in answers],
        sorted(set(true)),
    )
    expected = precision_recall_fscore_support(true, predicted, zero_division=0)
    assert [list(found["classes"][x].values()) for x in names] == [
        pytest.approx(x) for x in zip(*expected, strict=True)
    ]
    matrix = confusion_matrix(true, predicted)
    errors = {
        (a, b): matrix[i, j]
        for i, a in enumerate(names)
        for j, b in enumerate(names)
        if i != j and matrix[i, j]
    }
    assert {(x["label"], x["predicted"]): x["rows"] for x in found["confusions"]} == errors != {}
    scores = list(csv.DictReader(Path("scores.csv").read_text().splitlines()))
    assert [float(x["probability"]) for x in scores] == pytest.approx(
        [max(x["probabilities"].values()) for x in answers]
    )
    page = in_chromium(Path("runs/job/report.html"), tmp_path / "profile")
    assert (sorted(row[0] for row in page.table("classes")), len(page.table("confusions"))) == (
        names,
        len(errors),
    )
