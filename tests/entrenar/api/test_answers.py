"""What generate and eval read and write, and how long their answers may be."""

import csv
import io
import json
from pathlib import Path

import pytest
import yaml

from tests.support import models


def answered(entrenar, tiny, line, output, *flags):
    Path("in.jsonl").write_text(line)
    entrenar.json("generate", tiny, "--data", "in.jsonl", "-o", output, *flags)
    return Path(output).read_text()


def test_the_default_length_follows_the_references(entrenar, recipe, saying, tmp_path):
    model = models.save_model(tmp_path / "long", max_position_embeddings=1024)
    reference = "7" + " 7" * 150
    rows, gates = [{"prompt": "red", "completion": reference}], {"exact_match": {"min": 1}}
    job = recipe(rows, model=str(model), data={"val": "rows.jsonl"}, gates=gates)
    assert (tokens := saying(reference)) > 300
    scoring = "eval", model, "--data", "rows.jsonl", "--generate"
    assert entrenar.json(*scoring)["exact_match"] == 1
    cut = entrenar(*scoring, "--max-new-tokens", 256, "--json")
    assert (json.loads(cut.out)["exact_match"], "cut 1 of 1 answer" in cut.err) == (0, True)
    saying(reference)
    assert entrenar.json("train", job)["exact_match"] == 1
    stored = yaml.safe_load(Path("runs/job/recipe.yaml").read_text())
    assert stored["eval"]["max_new_tokens"] > tokens
    saying(reference)
    assert entrenar("train", job, "--resume", "--set=eval.max_new_tokens=256").status == 3


@pytest.mark.parametrize(("short_by", "reason"), [(0, "stop"), (1, "length")])
def test_an_answer_says_why_it_ended(entrenar, tiny, saying, short_by, reason):
    flags = "--max-new-tokens", saying("red cat") - short_by
    row = json.loads(answered(entrenar, tiny, '{"prompt": "a"}', "out.jsonl", *flags))
    assert row == {"prompt": "a", "generated": "red cat", "finish_reason": reason}
    saying("red cat")
    assert entrenar.json("generate", tiny, "a", *flags)["finish_reason"] == reason


def test_fields_are_copied_as_written(entrenar, tiny, saying):
    saying("red")
    fields = '{"prompt": "a", "id": 12345678901234567890.5, "price": [{"net": 1.50}], '
    fields += r'"big": 1e999, "n": NaN, "s": "\ud800\u2028é"'
    expected = fields + ', "generated": "red", "finish_reason": "stop"}'
    assert answered(entrenar, tiny, fields + "}", "out.jsonl") == expected + "\n"
    assert answered(entrenar, tiny, fields + "}", "out.json") == f"[\n{expected}\n]\n"


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("OUT.TSV", "\t")])
def test_a_table_holds_no_formula(entrenar, tiny, saying, name, delimiter):
    saying("=1+1")
    line = '{"prompt": "a,\\t\\"b\\"\\nc", "@id": -1.50, "note": " -2+3", "sum": "-7", '
    line += '"tags": ["é", 2.0], "none": null}'
    table = csv.DictReader(io.StringIO(answered(entrenar, tiny, line, name)), delimiter=delimiter)
    copied = {"prompt": 'a,\t"b"\nc', "'@id": "-1.50", "note": "' -2+3", "sum": "-7"}
    copied |= {"tags": '["é", 2.0]', "none": ""}
    assert list(table) == [copied | {"generated": "'=1+1", "finish_reason": "stop"}]


def test_what_cannot_be_written_is_refused(entrenar, tiny):
    Path("in.jsonl").write_text('{"prompt": "a", "finish_reason": "stop"}')
    for output, words in [("out.xlsx", "not written"), ("out.csv", "'finish_reason'")]:
        error = entrenar.refusal("generate", tiny, "--data", "in.jsonl", "-o", output)
        assert words in error["message"]


def test_a_dash_reads_the_prompt(entrenar, tiny, monkeypatch):
    def text(prompt):
        return entrenar.json("generate", tiny, prompt, "--raw", "--max-new-tokens", 4)["text"]

    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffred\r\ncat\r\n"))
    assert text("-") == text("red\ncat") != text(" -")
    assert "standard input" in entrenar.refusal("generate", tiny, "-")["message"]
