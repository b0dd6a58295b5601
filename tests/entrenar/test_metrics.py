"""The built-in metrics, against the libraries that define them, and the parsing of tool calls."""

import json
import random
from pathlib import Path

import pytest

from engine.data.formats.tool_calls import as_message
from entrenar.metrics import TEXT_METRICS, json_match, rouge_l
from tests.support import models

# The GPU host collects every module, and has none of these.
sacrebleu = pytest.importorskip("sacrebleu", exc_type=ImportError)
RougeScorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer
squad = pytest.importorskip("torchmetrics.functional.text").squad

WORDS = ["The", "the", "a", "cat", "Cat,", "dog's", "well-fed", "7.5", "x_1", "(an)", "ran!", "\n"]


def squad_f1(ours, theirs):
    target = {"answers": {"answer_start": [0], "text": [theirs]}, "id": "1"}
    return float(squad({"prediction_text": ours, "id": "1"}, target)["f1"]) / 100


REFERENCES = {
    "token_f1": squad_f1,
    "rouge_l": lambda ours, theirs: RougeScorer(["rougeL"]).score(theirs, ours)["rougeL"].fmeasure,
    "chrf": lambda ours, theirs: sacrebleu.sentence_chrf(ours, [theirs]).score / 100,
}


def text_pairs(count, least=0):
    choose = random.Random(0)
    texts = [" ".join(choose.choices(WORDS, k=choose.randint(least, 9))) for _ in range(2 * count)]
    return list(zip(texts[::2], texts[1::2], strict=True))


@pytest.mark.parametrize("name", REFERENCES)
def test_a_metric_agrees_with_its_library(name):
    for pair in text_pairs(200):
        assert TEXT_METRICS[name](*pair) == pytest.approx(REFERENCES[name](*pair)), pair


def test_eval_gives_each_rows_value_and_their_mean(entrenar, tiny, answering):
    pairs = [(ours.strip(), theirs.strip()) for ours, theirs in text_pairs(5, least=3)]
    rows = [{"prompt": str(i), "completion": x, "loss": "mine"} for i, (_, x) in enumerate(pairs)]
    answering({str(i): answer for i, (answer, _) in enumerate(pairs)})
    data, flags = models.write_rows(Path("a.jsonl"), rows), [f"--metric={x}" for x in REFERENCES]
    found = entrenar.json("eval", tiny, "--data", data, *flags, "-o", "out.jsonl")
    written = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    for name, reference in REFERENCES.items():
        assert [row[name] for row in written] == pytest.approx(
            values := [reference(*x) for x in pairs]
        )
        assert found[name] == pytest.approx(sum(values) / 5)
    assert {row["input_loss"] for row in written} == {"mine"}
    assert written[found["worst"][0]["row"] - 1]["token_f1"] == min(x["token_f1"] for x in written)


def test_rouge_has_words_in_every_script():
    assert [rouge_l(x, x) for x in ("Привет, мир", "नमस्ते दुनिया")] == [1, 1]
    assert (rouge_l("我爱猫", "我爱狗"), rouge_l("año", "ano")) == (pytest.approx(2 / 3), 0)


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        (' {"b": [1.0, "\\u00e9"],\n"a": true}', 1),
        ('{"a": 1, "b": [1, "é"]}', 0),
        ('{"a": true, "b": ["é", 1]}', 0),
        ('{"a": true, "b": [1, "é"]} Done.', 0),
        ("[" * 10**5, 0),
    ],
    ids=range(5),
)
def test_json_is_matched_by_value(answer, score):
    assert json_match(answer, '{"a": true, "b": [1, "é"]}') == score


CALL = '{"name": "tide", "arguments": {"port": "Vigo"}}'


@pytest.mark.parametrize(
    ("answer", "content", "calls"),
    [
        (f"Wait.\n<tool_call>\n{CALL}\n</tool_call><tool_call>{CALL}</tool_call>", "Wait.", 2),
        (CALL.replace("arguments", "parameters"), "", 1),
        (f"[{CALL}, {CALL}]", "", 2),
        (f"<think><tool_call>{CALL}</tool_call></think>No.", None, 0),
        (f"<tool_call>{CALL[:-1]}</tool_call>", None, 0),
        (f"<tool_call>{CALL}", None, 0),
        ('{"name": "Vigo"}', None, 0),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", 2),
        (f"Perhaps <tool_call>{CALL}</tool_call></think>No.", None, 0),
        ("<tool_call><function=tide><parameter=port>Vigo</function></tool_call>", None, 0),
        ('<|tool_call>call:tide{port:<|"|>Vigo}<tool_call|>', None, 0),
        ("<function_calls>tide(port=open('Vigo'))</function_calls>", None, 0),
    ],
)
def test_calls_are_parsed_from_an_answer(answer, content, calls):
    message = as_message(answer)
    assert message["content"] == (answer if content is None else content)
    expected = {"type": "function", "function": json.loads(CALL)}
    assert message.get("tool_calls", []) == [expected] * calls


def xml_call(value):
    return f"<tool_call><function=a-b><parameter=from>{value}</parameter></function></tool_call>"


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        ("<|tool_call_start|>[a-b(from='x=f(\n1)')]<|tool_call_end|>", "x=f(\n1)"),
        ('<function_calls>a-b(from={"k": null})</function_calls>', {"k": None}),
        ('[TOOL_CALLS]a-b[CALL_ID]abc123xyz[ARGS]{"from": 1}', 1),
        *[(xml_call(text), text) for text in ("a </think> b", "1e999", "1_000", "007")],
        (xml_call("-2.5e3"), -2500),
    ],
)
def test_names_and_values_survive_parsing(answer, value):
    (call,) = as_message(answer)["tool_calls"]
    assert call["function"] == {"name": "a-b", "arguments": {"from": value}}
