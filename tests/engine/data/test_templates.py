"""The stock chat templates that trl carries, and the mistakes that other tools make with them."""

import json
import re
from datetime import date
from importlib.metadata import distribution
from pathlib import Path

import pytest
import transformers
import yaml

from engine.data.chat import sandbox
from engine.data.chat.template import ChatTemplate
from engine.data.formats.tool_calls import as_message, split_reasoning
from engine.models.runnable import open_runnable
from tests.support import models
from tests.support.rows import trained_text, turns

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
MARKER = r"<\|[\w\"]+\|?>|<\w+\|>|<(?:start|end)_of_turn>"
MARKER += r"|\[/?(?:INST|TOOL_\w+|AVAILABLE_TOOLS|ARGS|THINK)\]"
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Now.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Lima"}},
}
WITH_TOOLS = [
    {"role": "user", "content": "Lima?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "name": "weather", "content": "foggy"},
    {"role": "assistant", "content": "cat"},
]


@pytest.fixture
def stock(tmp_path):
    """Saves `model` with a template, and gives its tokenizer. Its padding token is its EOS."""

    def save(name):
        source = STRICT if name == "strict" else (TEMPLATES / f"{name}.jinja").read_text()
        models.save_model(tmp_path / "model", vocab_size=400, max_position_embeddings=2048)
        markers = sorted({*re.findall(MARKER, source), "<|user|>", "<|assistant|>"})
        return models.save_tokenizer(tmp_path / "model", source, markers)

    return save


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3", "cat<|eot_id|>dog runs<|eot_id|>"),
        ("llama3_1", "cat<|eot_id|>dog runs<|eot_id|>"),
        ("llama3_2", "cat<|eot_id|>dog runs<|eot_id|>"),
        ("qwen2_5", "cat<|im_end|> dog runs <|im_end|>"),
        ("qwen3", "cat<|im_end|><think>\n\n</think>\n\n dog runs <|im_end|>"),
        ("gemma", "cat<end_of_turn>dog runs<end_of_turn>"),
        ("gemma3", "cat<end_of_turn>dog runs<end_of_turn>"),
        ("mistral", " cat<|im_end|>  dog runs <|im_end|>"),
        ("mistral_v2", " cat<|im_end|>  dog runs <|im_end|>"),
        ("mistral_v3", "cat<|im_end|> dog runs <|im_end|>"),
        ("phi3", "cat<|end|> dog runs <|end|>"),
        ("phi3_5", "cat<|end|> dog runs <|end|>"),
        ("phi4", "cat<|im_end|> dog runs <|im_end|>"),
        ("phi4_mini", "cat<|end|> dog runs <|end|>"),
    ],
)
def test_ids_and_trained_spans(entrenar, recipe, stock, name, expected):
    """Each question holds its answer; most templates trim it, and Qwen3's changes earlier turns."""
    tokenizer, row = stock(name), turns("cat", "cat", "say dog runs", " dog runs ")
    outcome = entrenar("validate", recipe([row], model="model"), "--show", 1, "--json")
    (example,) = json.loads(outcome.out)["examples"]
    assert example["input_ids"] == tokenizer.apply_chat_template(row["messages"])["input_ids"]
    assert example["input_ids"].count(tokenizer.bos_token_id) <= 1
    assert trained_text(tokenizer, example) == expected
    assert "warning" not in outcome.err


LIMA = '{"name": "weather", "arguments": {"city": "Lima"}'


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("llama3_1", LIMA.replace("arguments", "parameters") + "}<|eot_id|>"),
        ("qwen2_5", "<tool_call>\n" + LIMA + "}\n</tool_call><|im_end|>"),
        ("qwen3", "<tool_call>\n" + LIMA + "}\n</tool_call><|im_end|>"),
        ("mistral_medium_3_5", '[TOOL_CALLS]weather[ARGS]{"city": "Lima"}<|im_end|>'),
    ],
)
def test_tool_calls_are_trained_and_their_results_are_not(examples, stock, name, call):
    tokenizer = stock(name)
    as_openai = json.loads(json.dumps(WITH_TOOLS))
    as_openai[1]["content"] = None
    as_openai[1]["tool_calls"][0]["function"]["arguments"] = '{"city": "Lima"}'
    rows = [
        {"messages": WITH_TOOLS, "tools": [WEATHER]},
        {"messages": as_openai, "tools": json.dumps([WEATHER])},
    ]
    first, second = examples(rows, model="model")
    assert first == second
    assert (
        first["input_ids"]
        == tokenizer.apply_chat_template(WITH_TOOLS, tools=[WEATHER])["input_ids"]
    )
    trained = trained_text(tokenizer, first)
    assert trained.startswith(call)
    assert re.fullmatch(r"(<think>\s+</think>)?\s*cat<\|\w+\|>", trained.removeprefix(call))


ARGUMENTS = {"city": "12, {a:b}", "zip": "123", "days": 3, "units": ["c", {"a": True, "b": None}]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "thinks"),
    [
        *[(x, True) for x in ("qwen3_5_think", "qwen3_5_nothink", "qwen3_8", "gemma4_v10")],
        *[(x, True) for x in ("lfm2_2_5", "lfm2_2_5_v4", "mistral_medium_3_5")],
        *[(x, False) for x in ("gemma4", "lfm2_v2", "olmo3_instruct")],
    ],
)
def test_the_calls_that_a_template_teaches_are_read_back(examples, stock, name, thinks):
    tokenizer, schema = stock(name), {"type": "object", "properties": {"zip": {"type": "string"}}}
    tools = [{"type": "function", "function": WEATHER["function"] | {"parameters": schema}}]
    calls = [CALL | {"function": {"name": "weather", "arguments": x}} for x in (ARGUMENTS, {})]
    answer = {"role": "assistant", "content": "", "tool_calls": calls}
    messages = [WITH_TOOLS[0], answer | ({"reasoning_content": "blue"} if thinks else {})]
    (example,) = examples([{"messages": messages, "tools": tools}], model="model")
    assert example["input_ids"] == tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
    assert ("blue" in trained_text(tokenizer, example)) == thinks

    trained = [x for x in example["labels"] if x != -100]
    text = open_runnable("model").example_tokenizer().raw.decode(trained)
    assert ("blue" in split_reasoning(text)[0], "blue" in split_reasoning(text)[1]) == (
        thinks,
        False,
    )
    message = as_message(text, tools)
    assert [x["function"] for x in message["tool_calls"]] == [x["function"] for x in calls]
    assert message["content"] == split_reasoning(text)[0].strip()


STRICT = """\
{%- for m in messages if m.role != "tool" and not m.tool_calls %}
{%- if (m.role == "user") != loop.index is odd %}{{ raise_exception("must alternate") }}{% endif %}
{%- endfor %}
{%- for m in messages %}
{%- if m.role != "assistant" %} {{ m.role }} {{ m.content }} REPLY
{%- elif m.tool_calls %} CALL {{ m.tool_calls[0].function | tojson }}{{ eos_token }}
{%- else %} {{ m.content }}{{ eos_token }}
{%- endif %}
{%- endfor %}"""


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("strict", f" CALL {LIMA}}}<|im_end|> cat<|im_end|>"),
        (
            "gptoss",
            ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Lima"}<|call|>'
            "<|channel|>final<|message|>cat<|return|>",
        ),
        (
            "gemma4",
            '<|tool_call>call:weather{city:<|"|>Lima<|"|>}<tool_call|><|tool_response>cat<turn|>',
        ),
    ],
)
def test_templates_that_need_a_call_before_its_result(examples, stock, name, expected):
    tokenizer = stock(name)
    (example,) = examples([{"messages": WITH_TOOLS}], model="model")
    assert example["input_ids"] == tokenizer.apply_chat_template(WITH_TOOLS)["input_ids"]
    assert trained_text(tokenizer, example) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "mistral_medium_3_5"])
def test_a_long_conversation_is_rendered_no_more_often_than_a_short_one(
    entrenar, recipe, stock, monkeypatch, name
):
    tokenizer, render, calls, found = stock(name), ChatTemplate.render, [], []
    monkeypatch.setattr(ChatTemplate, "render", lambda *x, **y: calls.append(1) or render(*x, **y))
    for repeats in (2, 6):
        job = recipe([{"messages": WITH_TOOLS * repeats}], model="model")
        (example,) = entrenar.json("validate", job, "--show", 1)["examples"]
        trained = trained_text(tokenizer, example)
        assert (trained.count("Lima"), trained.count("cat")) == (repeats, repeats)
        assert "foggy" not in trained
        found.append(len(calls))
        calls.clear()
    assert found[0] == found[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
            "seconds",
        ),
        ("{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) }}{% endmacro %}{{ f(60) }}", "seconds"),
        ("{{ 'a' * 3000000000 }}", "characters"),
        ("{{ 9 ** 9999999999 }}", "characters"),
        ("{{ 'a' | center(3000000000) }}", "characters"),
        ("{{ 'a'.zfill(3000000000) }}", "characters"),
        ("{% set a = 'a' * 99999 %}{{ a.replace('a', a) }}", "characters"),
        ("{% set a = 'a' * 9999999 %}{% for i in range(9) %}{{ a }}{% endfor %}", "characters"),
        ("{% set a = 'ab' %}" + "{% set a = a ~ a %}" * 40, "MiB"),
        ("{% break %}", "not valid Jinja"),
        ("{{ " + "(" * 999 + ")" * 999 + " }}", "nested too deeply"),
    ],
    ids=range(11),
)
def test_a_template_that_passes_a_limit(entrenar, recipe, monkeypatch, source, cause):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1 if cause == "seconds" else 60)
    monkeypatch.setattr(sandbox, "MAX_BYTES", 32 << 20)
    Path("own.jinja").write_text(source)
    error = entrenar.refusal("validate", recipe(data={"chat_template": "own.jinja"}))
    assert (Path(error["file"]).name, cause in error["message"]) == ("own.jinja", True)


def test_a_call_that_ends_in_another_token(examples, stock):
    tokenizer = stock("llama3_1")
    data = {"chat_template_kwargs": {"builtin_tools": ["weather"]}}
    (example,) = examples([{"messages": WITH_TOOLS}], model="model", data=data)
    assert (
        trained_text(tokenizer, example)
        == '<|python_tag|>weather.call(city="Lima")<|eom_id|>cat<|eot_id|>'
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": WITH_TOOLS}, "leaves out a tool call"),
        (turns("a", "b") | {"tools": [WEATHER]}, "ignores tools"),
    ],
)
@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
def test_a_template_that_would_lose_the_tools(entrenar, recipe, row, cause, train_on):
    assert (
        cause in entrenar.refusal("validate", recipe([row], data={"train_on": train_on}))["message"]
    )


def test_a_calls_arguments_under_another_name(entrenar, recipe, examples, stock):
    def calling(key):
        call = {"role": "assistant", "tool_calls": [{"name": "weather", key: {"city": "Lima"}}]}
        return {"messages": [WITH_TOOLS[0], call]}

    stock("qwen2_5")
    first, *others = examples(
        list(map(calling, ["arguments", "parameters", "args"])), model="model"
    )
    assert others == [first, first]
    assert (
        "found params"
        in entrenar.refusal("validate", recipe([calling("params")], model="model"))["message"]
    )


def test_exact_match_expects_what_the_template_teaches(entrenar, recipe, stock):
    stock("qwen3")
    sections = {"lora": False, "optimizer": {"lr": 0.02}, "training": {"epochs": 40}}
    entrenar.json("train", recipe([turns("red", "cat")], model="model", **sections))
    assert (
        entrenar.json("eval", "runs/job", "--data", "rows.jsonl", "--generate")["exact_match"] == 1
    )


@pytest.mark.parametrize(
    ("name", "reads_parts"), [("gemma3", True), ("qwen2_5", False), ("llama3", False)]
)
def test_content_in_parts(examples, stock, name, reads_parts):
    tokenizer = stock(name)
    parts = turns(
        *([{"type": "text", "text": x} for x in texts] for texts in (["red ", "cat"], ["dog"]))
    )
    (example,) = examples([parts], model="model")
    same = parts if reads_parts else turns("red cat", "dog")
    assert example["input_ids"] == tokenizer.apply_chat_template(same["messages"])["input_ids"]
    assert re.fullmatch("dog<.*>", trained_text(tokenizer, example))


def test_reasoning_is_trained_where_the_template_keeps_it(entrenar, recipe, examples, stock):
    tokenizer, row = stock("qwen3"), turns("red", "cat")
    row["messages"][1]["reasoning_content"] = "blue"
    inline = turns("red", "<think>\nblue\n</think>\n\ncat")
    for example in examples([row, inline], model="model"):
        assert trained_text(tokenizer, example) == "<think>\nblue\n</think>\n\ncat<|im_end|>"
    twice = [{"messages": x["messages"] * 2} for x in (row, inline)]
    for example in examples(twice, model="model"):  # the template drops the earlier one's
        assert trained_text(tokenizer, example).count("blue") == 1
    stock("deepseek_r1_distill")  # which drops the last one's too
    error = entrenar.refusal("validate", recipe([row, inline], model="model"))
    assert error["message"].count("data.chat_template") == 2


def test_template_variables_reach_the_run_and_stay_text(entrenar, recipe, examples, stock):
    tokenizer, row = stock("qwen3"), turns("red", "cat")
    data = {"chat_template_kwargs": {"enable_thinking": False}}
    (example,) = examples([row], model="model", data=data)
    assert trained_text(tokenizer, example) == "cat<|im_end|>"
    entrenar.json("train", "job.yaml")
    saved = transformers.AutoTokenizer.from_pretrained("runs/job/adapter")
    for asked in (False, True):
        options = {"add_generation_prompt": True, "tokenize": False}
        assert saved.apply_chat_template(
            row["messages"][:1], **options, **{"enable_thinking": True} if asked else {}
        ) == tokenizer.apply_chat_template(row["messages"][:1], enable_thinking=asked, **options)

    tokenizer, text = stock("llama3_1"), "{{ 6 * 7 }} %} '\"\\ é\n"
    (example,) = examples(
        [row], model="model", data={"chat_template_kwargs": {"date_string": text}}
    )
    assert (
        example["input_ids"]
        == tokenizer.apply_chat_template(row["messages"], date_string=text)["input_ids"]
    )
    job = recipe(model="model", data={"chat_template_kwargs": {"enable_thinkin": False}})
    assert "no variable 'enable_thinkin'" in entrenar.refusal("validate", job)["message"]


def test_a_run_pins_the_date_that_its_template_prints(entrenar, recipe, stock, monkeypatch):
    tokenizer = stock("llama3_2")
    entrenar.json("train", recipe([turns("red", "cat")], model="model"))
    assert yaml.safe_load(Path("runs/job/recipe.yaml").read_text())["data"]["date"] == str(
        date.today()
    )
    before = entrenar.json("validate", "job.yaml", "--show", 1)

    class Later(date):
        today = classmethod(lambda cls: cls(2099, 1, 2))

    for module in (
        "entrenar.job.tokenizer_setup",
        "engine.data.chat.template",
        "engine.data.tokenization.example_tokenizer",
    ):
        monkeypatch.setattr(f"{module}.date", Later)
    assert entrenar.json("validate", "runs/job/recipe.yaml", "--show", 1) == before
    (later,) = entrenar.json("validate", "job.yaml", "--show", 1)["examples"]
    assert "02 Jan 2099" in tokenizer.decode(later["input_ids"])


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [
        ("last", "dog<|im_end|>"),
        ("all", "user\nred<|im_end|>\n<|im_start|>assistant\ncat<|im_end|>\n<|im_start|>user"),
    ],
)
def test_train_on(entrenar, recipe, examples, tiny, train_on, expected):
    (example,) = examples(
        [turns("red", "cat", "blue", "dog")], data={"train_on": train_on, "val": "rows.jsonl"}
    )
    assert trained_text(transformers.AutoTokenizer.from_pretrained(tiny), example).startswith(
        expected
    )
    loss = entrenar.json("train", "job.yaml")["eval_loss"]
    assert entrenar.json("eval", "runs/job", "--data", "rows.jsonl")["loss"] == pytest.approx(loss)


def test_another_template_or_none_is_used_and_saved(entrenar, examples, tiny, tmp_path):
    other = models.CHATML.replace("{{ m.role }}", "{{ m.role | upper }}").replace(
        ">assistant", ">ASSISTANT"
    )
    Path("other.jinja").write_text(other)
    models.save_model(tmp_path / "donor", template=other)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    for choice, start, saved in [
        ("other.jinja", "<|im_start|>USER\nred", other),
        ({"from": "donor"}, "<|im_start|>USER\nred", other),
        (False, "<s>red cat<|im_end|>", None),
    ]:
        rows = [{"prompt": "red", "completion": " cat"}]
        (example,) = examples(rows, data={"chat_template": choice}, export=["merged"])
        assert tokenizer.decode(example["input_ids"]).startswith(start)
        entrenar.json("train", "job.yaml", "--overwrite")
        for folder in ("runs/job/adapter", "runs/job/model"):
            assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == saved
        assert entrenar.json("validate", "runs/job/recipe.yaml", "--show", 1)["examples"] == [
            example
        ]


def test_a_foreign_templates_end_of_turn_can_be_added(entrenar, recipe, tiny):
    data = {"chat_template": str(TEMPLATES / "gemma.jinja")}
    shown = entrenar("validate", recipe([turns("red", "cat")], data=data), "--show", 1).out
    assert "⟦cat<|im_end|>⟧<end_of_turn>" in shown
    model = {"path": str(tiny), "add_tokens": ["<start_of_turn>", "<end_of_turn>"]}
    outcome = entrenar(
        "validate", recipe([turns("red", "cat")], model=model, data=data), "--show", 1
    )
    assert "⟦cat<end_of_turn>⟧" in outcome.out
    assert "warning" not in outcome.err


@pytest.mark.parametrize(
    ("start", "row", "warning"),
    [
        ("{{ bos_token * 2 }}", turns("red", "cat"), "two BOS tokens"),
        ("", turns(" ", "cat"), "the user says nothing"),
    ],
)
def test_a_doubtful_conversation_is_warned_of(entrenar, recipe, tmp_path, start, row, warning):
    models.save_model(tmp_path / "model", template=start + models.CHATML)
    for _ in ("tokenized", "cached"):
        assert warning in entrenar("validate", recipe([row], model="model")).err


def test_rows_are_never_run_and_templates_are_confined(entrenar, recipe, examples, tiny):
    (example,) = examples([turns("{{ 6 * 7 }}", "{% raw %}")], data={"system": "{{ 1 + 1 }}"})
    text = transformers.AutoTokenizer.from_pretrained(tiny).decode(example["input_ids"])
    assert all(part in text for part in ("{{ 6 * 7 }}", "{% raw %}", "{{ 1 + 1 }}"))
    Path("t.jinja").write_text("{{ ''.__class__.__mro__ }}")
    assert (
        "unsafe"
        in entrenar.refusal("validate", recipe(data={"chat_template": "t.jinja"}))["message"]
    )
