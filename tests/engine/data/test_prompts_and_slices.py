"""`prompt_template`, and slices of a source's rows."""

import json
import random
from pathlib import Path

import pytest
import transformers
from datasets import ReadInstruction

from engine.data.slices import parse_split
from tests.support import models

DIALOGUES = [
    {"Dialogue": "red {cat}", "topic": "dog", "summary": "blue", "id": 1},
    {"Dialogue": "green bird", "topic": " ", "summary": "runs", "id": 2},
]
TEMPLATES = ["On {topic}, {{briefly}}:\n{dialogue}", "Summarise:\n{dialogue}"]
PROMPTS = ["On dog, {briefly}:\nred {cat}", "Summarise:\ngreen bird"]
DATA = {"prompt_template": TEMPLATES, "columns": {"completion": "summary"}}


def test_a_slice_selects_the_rows_that_datasets_does():
    choose = random.Random(0)
    for _ in range(500):
        unit, count = choose.choice(["", "%"]), choose.randint(100, 300)
        start, stop = (choose.choice(["", f"{choose.randint(-100, 100)}{unit}"]) for _ in "ab")
        split = f"train[{start}:{stop}]"
        (theirs,) = ReadInstruction.from_spec(split).to_absolute({"train": count})
        _, ours = parse_split(split)
        expected = range(count)[theirs.from_ : theirs.to]
        assert list(ours.rows(count) if ours else range(count)) == list(expected), split


@pytest.mark.parametrize(
    ("source", "kept"),
    [
        ({"split": "train[:30%]"}, [0, 1, 2]),
        ({"split": "train[-2:]"}, [8, 9]),
        ({"split": "train[4:]", "limit": 2}, [4, 5]),
        ({"split": "train[7:50]", "sample": 5}, [7, 8, 9]),
    ],
)
def test_a_slice_comes_before_the_limit_and_the_sample(examples, source, kept):
    rows = models.conversations(10)
    whole = [x["input_ids"] for x in examples(rows)]
    sliced = examples(rows, data={"train": {"path": "rows.jsonl", **source}})
    assert [x["input_ids"] for x in sliced] == [whole[i] for i in kept]


def test_a_sliced_validation_file_is_scored_and_evaluated_on_those_rows(entrenar, recipe):
    train, val = ({"path": "rows.jsonl", "split": x} for x in ("train[:70%]", "train[70%:]"))
    summary = entrenar.json("train", recipe(data={"train": train, "val": val}), "-o", "run")
    scored = entrenar.json("eval", "run", "--device", "cpu", "-o", "scored.jsonl")
    assert (scored["rows"], scored["loss"]) == (3, pytest.approx(summary["eval_loss"], abs=1e-5))


def test_a_template_gives_the_tokens_of_its_prompt_written_out(examples):
    plain = [
        {"prompt": x, "completion": y["summary"]} for x, y in zip(PROMPTS, DIALOGUES, strict=True)
    ]
    assert examples(DIALOGUES, data=DATA) == examples(plain)


def test_a_classifier_reads_the_template_as_its_text(examples, tiny):
    data = {"prompt_template": TEMPLATES, "columns": {"label": "summary"}}
    expected = transformers.AutoTokenizer.from_pretrained(tiny)(PROMPTS)["input_ids"]
    assert [x["input_ids"] for x in examples(DIALOGUES, task="classify", data=data)] == expected


def test_a_run_applies_its_template_to_files(entrenar, recipe):
    entrenar.json("train", recipe(DIALOGUES, data=DATA), "-o", "run")
    options = ("--max-new-tokens", 6, "--device", "cpu")
    entrenar.json("generate", "run", "--data", "rows.jsonl", "-o", "out.jsonl", *options)
    answers = [json.loads(x)["generated"] for x in Path("out.jsonl").read_text().splitlines()]
    assert answers == [entrenar.json("generate", "run", x, *options)["text"] for x in PROMPTS]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"prompt_template": "no field"}, "should be text with fields in braces"),
        ({"prompt_template": "{dialogue!r}"}, "should be text with fields in braces"),
        ({"prompt_template": "{dialogue"}, "should be text with fields in braces"),
        ({"prompt_template": TEMPLATES[0]}, "the row has no topic for its prompt_template"),
        ({"columns": {"prompt": "id", "completion": "summary"}}, "would replace the row's prompt"),
        (
            {"prompt_template": "{dialog}", "columns": {"prompt": "id", "completion": "summary"}},
            "no row of data.train has any of its fields (dialog)",
        ),
        ({"train": {"path": "rows.jsonl", "split": "train[5:]"}}, "selects no row"),
        ({"train": {"path": "rows.jsonl", "split": "train[:101%]"}}, "at most 100"),
        ({"train": {"path": "rows.jsonl", "split": "train[1]"}}, "perhaps with a slice"),
        ({"train": {"path": "rows.jsonl", "split": "test[:1]"}}, "has no effect without hub"),
    ],
)
def test_a_wrong_template_or_slice(entrenar, recipe, data, cause):
    assert cause in entrenar.refusal("validate", recipe(DIALOGUES, data=DATA | data))["message"]
