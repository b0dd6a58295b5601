"""gpt-oss's template: its channels, its stop tokens, and its answers in generate and chat."""

import io
import json
from importlib.metadata import distribution
from itertools import chain, product
from pathlib import Path

import pytest

import entrenar as api
from tests.support import families, models
from tests.support.rows import trained_text

MARKERS = [
    f"<|{x}|>" for x in ("start", "channel", "message", "end", "return", "call", "constrain")
]
THOUGHT = "<|channel|>analysis<|message|>A bird?<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
TIDE = {"name": "tide", "description": "When.", "parameters": {"type": "object", "properties": {}}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Lima"}}}


@pytest.fixture
def tokenizer(tmp_path, entrenar):
    """Saves `model`, whose EOS is none of Harmony's tokens."""
    template = Path(distribution("trl").locate_file("trl/chat_templates/gptoss.jinja")).read_text()
    families.save(tmp_path / "model", "gpt-oss", max_position_embeddings=131_072)
    return models.save_tokenizer(tmp_path / "model", template, MARKERS)


@pytest.fixture
def saying(tokenizer, monkeypatch):
    """Makes the model give these answers in turn, and returns what each was prompted with."""

    def script(*answers):
        encoded = [tokenizer.encode(x, add_special_tokens=False) for x in answers]
        tokens, prompts = chain.from_iterable(map(enumerate, encoded)), []

        def sample(logits, ids, *_):
            position, token = next(tokens)
            prompts.extend([tokenizer.decode(ids)] * (position == 0))
            return token

        monkeypatch.setattr("engine.generation.scheduler.sample_token", sample)
        return prompts

    return script


def test_only_the_token_that_stops_an_answer_is_trained(entrenar, recipe, tokenizer):
    messages = [
        {"role": "user", "content": "One?"},
        {"role": "assistant", "content": "dog"},
        {"role": "user", "content": "Two?"},
        {"role": "assistant", "content": "cat", "thinking": "A bird?"},
    ]
    job = recipe([{"messages": messages}], model="model")
    (example,) = entrenar.json("validate", job, "--show", 1)["examples"]
    assert example["input_ids"] == tokenizer.apply_chat_template(messages)["input_ids"]
    assert trained_text(tokenizer, example) == f"{FINAL}dog{THOUGHT}{FINAL}cat<|return|>"


def test_an_answer_without_reasoning_is_plain_text_even_as_it_streams(saying):
    saying(*[f"{FINAL}red cat<|return|>"] * 2, f"{THOUGHT}{FINAL}red cat<|return|>")
    model = api.load("model")
    assert model.generate("One?") == "".join(model.stream("One?")) == "red cat"
    assert "".join(model.stream("One?")) == f"{THOUGHT}{FINAL}red cat"


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.tide<|channel|>commentary json",  # as the template writes it
        f"{THOUGHT}<|channel|>commentary to=functions.tide <|constrain|>json",  # as the model does
    ],
)
def test_a_call_stops_the_answer_and_is_parsed(entrenar, saying, header):
    saying(f'{header}<|message|>{{"port": "Lima"}}<|call|>', f"{header}<|message|>{{port<|call|>")
    Path("tools.json").write_text(json.dumps([TIDE]))
    found, malformed = (entrenar.json("generate", "model", "?", "--tools=tools.json") for _ in "12")
    assert (found["tool_calls"], found["finish_reason"]) == ([CALL], "stop")
    assert (malformed["tool_calls"], malformed["text"].endswith("{port")) == ([], True)


def test_a_chat_gives_the_template_each_channel_in_its_own_field(entrenar, saying, monkeypatch):
    call = '<|channel|>commentary to=functions.tide json<|message|>{"port": "Lima"}<|call|>'
    prompts = saying(THOUGHT + call, f"{THOUGHT}{FINAL}At two.<|return|>", f"{FINAL}Yes.<|return|>")
    Path("tools.json").write_text(json.dumps([TIDE]))
    monkeypatch.setattr("sys.stdin", io.StringIO("When?\n14:00\nSure?\n"))
    messages = entrenar.json("chat", "model", "--tools=tools.json")["messages"]
    assert [x["content"] for x in messages] == ["When?", "", "14:00", "At two.", "Sure?", "Yes."]
    assert ("A bird?" in prompts[1], "A bird?" in prompts[2]) == (True, False)
    assert f"<|start|>assistant{FINAL}At two.<|end|>" in prompts[2]


def test_a_row_without_a_stop_token_is_warned_of(entrenar, recipe, tokenizer):
    messages = [{"role": x, "content": "cat"} for x in ("user", "assistant", "user")]
    data = {"train": str(models.write_rows(Path("a.jsonl"), [{"messages": messages}]))}
    assert "will not learn to stop" in entrenar("validate", recipe(model="model", data=data)).err


def test_metrics_compare_the_final_channel(entrenar, saying):
    data = models.write_rows(Path("a.jsonl"), [{"prompt": "One?", "completion": "red cat"}])
    constrained = f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>"
    for metric, opening in product(
        ("exact_match", "token_f1"), (FINAL, THOUGHT + FINAL, constrained)
    ):
        saying(f"{opening}red cat<|return|>")
        arguments = "--data", data, "--metric", metric, "--max-new-tokens", 60
        assert entrenar.json("eval", "model", *arguments)[metric] == 1
