"""Which tokens a row becomes, and which of them are trained."""

import json
import random
from pathlib import Path

import pytest
import transformers

from engine.data.batching.packing import divide
from tests.support import models
from tests.support.rows import trained_text, turns


def test_smollm2_gets_the_ids_of_transformers(examples):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOLLM2)
    rows = [
        turns("Is 2024 año 中文 🙂?", "Yes: 1,234.", "a\u2028b", "def f():\n    pass"),
        turns("Hi", "Hi"),
    ]
    expected = [models.label(tokenizer, row["messages"]) for row in rows]
    assert [(x["input_ids"], x["labels"]) for x in examples(rows, model=models.SMOLLM2)] == expected


def test_the_row_shapes_agree(examples):
    chat = turns("red", "blue")
    lists = {"prompt": chat["messages"][:1], "completion": chat["messages"][1:]}
    first, *others = examples([chat, {"prompt": "red", "completion": "blue"}, lists])
    assert others == [first, first]
    assert examples([first]) == [first]
    assert examples([{"input_ids": [5, 6, 7]}]) == [
        {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}
    ]


def test_masks_and_system_fields_take_effect(examples):
    padded = {"input_ids": [0, 5, 6, 7, 0], "attention_mask": [0, 1, 1, 1, 0]}
    for mask in ("completion_mask", "assistant_masks"):
        assert examples([padded | {mask: [0, 0, 0, 1, 1]}]) == [
            {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}
        ]
    messages = [{"role": "system", "content": "cat"}, *turns("red", "blue")["messages"]]
    rows = [{"system": "cat", "prompt": "red", "completion": "blue"}, {"messages": messages}]
    first, second = examples(rows)
    assert first == second


def test_answers_within_a_prompt_are_not_trained(examples, tiny):
    messages = turns("red", "cat", "blue", "dog")["messages"]
    (example,) = examples([{"prompt": messages[:3], "completion": messages[3:]}])
    assert (
        trained_text(transformers.AutoTokenizer.from_pretrained(tiny), example) == "dog<|im_end|>"
    )


def test_without_a_template_there_is_one_bos_and_one_eos(examples, entrenar, recipe, tmp_path):
    model = models.save_model(tmp_path / "model", template=None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = [
        {"prompt": "red ", "completion": "cat"},
        {"prompt": "<s>red ", "completion": "cat<|im_end|>"},
    ]
    for example in examples(rows, model=str(model)):
        assert tokenizer.decode(example["input_ids"]) == "<s>red cat<|im_end|>"
        assert trained_text(tokenizer, example) == " cat<|im_end|>"  # one token spans the boundary
    error = entrenar.refusal("validate", recipe([turns("a", "b")], model=str(model)))
    assert "chat template" in error["message"]


def model_with_turns(folder, turn):
    template = "{% for m in messages %}{{ m.role }}: " + turn + "\n{% endfor %}"
    return str(models.save_model(folder / "model", template=template))


@pytest.mark.parametrize(
    ("turn", "answer", "complaint"),
    [
        ("{{ m.content }}<|im_end|>", "cat<|im_end|>", "data.special_tokens"),
        ("{{ m.content.split('!')[-1] }}<|im_end|>", "dog!cat", "leaves out text of message 1"),
        ("{{ m.content.split('!')[-1] }}<|im_end|>", "!", "leaves nothing of message 1"),
    ],
)
def test_a_template_that_spoils_an_answer(entrenar, recipe, tmp_path, turn, answer, complaint):
    job = recipe([turns("red", answer)], model=model_with_turns(tmp_path, turn))
    assert complaint in entrenar("validate", job).err


def test_fixed_text_before_the_end_of_turn_is_trained(examples, tmp_path):
    model = model_with_turns(tmp_path, "{{ m.content }} over<|im_end|>")
    (example,) = examples([turns("red", "cat", "blue", "dog")], model=model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    assert trained_text(tokenizer, example) == " cat over<|im_end|> dog over<|im_end|>"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [', "not valid JSON"),
        ("[1]", "JSON object"),
        ('{"question": "a", "answer": "b"}', "found question, answer"),
        ('{"prompt": "a", "prompt": "b", "completion": "c"}', "appears twice"),
        ('{"prompt": "a", "response": "b"}', "found prompt, response"),
        ('{"prompt": "a", "completion": "b", "label": false}', "bad answer"),
        ('{"messages": [{"role": "assistant", "content": "a", "train": false}]}', "is masked"),
        ('{"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}', "has a gap"),
        ('{"input_ids": [1, 2], "attention_mask": [0, 0]}', "nothing to train"),
        ('{"input_ids": [1, 2], "attention_mask": [1, 2]}', "only 0 and 1"),
        ('{"input_ids": [1, 2], "label": [-100, 2]}', "did you mean 'labels'"),
        ('{"prompt": "a", "completion": " "}', "nothing to train"),
        ('{"prompt": "a", "completion": ["b"]}', "completion[0] must be an object"),
        ('{"prompt": "\\ud800", "completion": "b"}', "broken character"),
        ('{"messages": [{"role": "asistant", "content": "a"}]}', "did you mean 'assistant'"),
        ('{"messages": [{"role": "user"}]}', "messages[0].content"),
        ('{"input_ids": [1, 2], "labels": [1, -100]}', "nothing to train"),
        ('{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}', "not shifted"),
        ('{"input_ids": [1, 2], "labels": [1]}', "2 input_ids but 1 labels"),
        ('{"input_ids": [1, 328]}', "outside the model's vocabulary"),
        ('{"input_ids": [1, -1]}', "outside the model's vocabulary"),
        (json.dumps({"input_ids": [1] * 257}), "257 tokens, more than 256"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named_before_any_output_exists(entrenar, recipe, line, cause):
    job = recipe()
    Path("rows.jsonl").write_text(f"{json.dumps(turns('a', 'b'))}\n\n{line}\n")
    error = entrenar.refusal("train", job)
    assert (Path(error["file"]).name, error["line"]) == ("rows.jsonl", 3)
    assert cause in error["message"]
    assert not Path("runs").exists()


def test_overlong_rows(entrenar, recipe):
    rows = [{"input_ids": [1] * 5}, {"input_ids": [2] * 30}]
    dropped = entrenar.json("validate", recipe(rows, data={"max_length": 10, "overlong": "drop"}))
    assert dropped.items() >= {"rows": 1, "tokens": 5, "trained_tokens": 4, "dropped": 1}.items()
    cutting = {"max_length": 10, "overlong": "truncate"}
    assert entrenar.json("validate", recipe(rows, data=cutting))["tokens"] == 15
    error = entrenar.refusal("validate", recipe([turns("red " * 20, "cat")], data=cutting))
    assert "nothing to train in its first 10 tokens" in error["message"]


def test_shown_rows_are_marked_and_cannot_control_the_terminal(entrenar, recipe):
    shown = entrenar("validate", recipe([turns("\x1b[2J[red]", "cat")]), "--show", 1).out
    assert "\\x1b[2J[red]" in shown
    assert "assistant\n⟦cat<|im_end|>⟧\n" in shown


def test_packs_hold_every_example_once_and_within_the_limit():
    choose = random.Random(0)
    for _ in range(200):
        examples = [[number] * choose.randint(1, 60) for number in range(choose.randint(1, 20))]
        groups = divide(examples, 50)
        assert sorted(example for group in groups for example in group) == examples
        assert all(len(group) == 1 or 0 < sum(map(len, group)) <= 50 for group in groups)
