"""Tools in generate and chat, and tool_call_match; and the chat's KV cache."""

import io
import json
from pathlib import Path

import pytest

import entrenar as api
from engine.data.chat.builtin_templates import CHATML
from engine.generation.kv_cache import KVCache
from tests.support import models

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]


def call(port):
    return {"type": "function", "function": {"name": "tide", "arguments": {"port": port, "day": 1}}}


def written(*ports):
    """The calls as a model might write them, with the keys in another order."""
    calls = ({"arguments": {"day": 1.0, "port": x}, "name": "tide"} for x in ports)
    return "".join(f"<tool_call>{json.dumps(x)}</tool_call>" for x in calls)


def exchange(question, *ports):
    answer = {"content": "", "tool_calls": list(map(call, ports))} if ports else {"content": "No."}
    results = [{"role": "tool", "content": f"{port} is high"} for port in ports]
    return [{"role": "user", "content": question}, {"role": "assistant", **answer}, *results]


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    return models.save_model(folder, template=CHATML, max_position_embeddings=2048)


@pytest.fixture
def tools(entrenar):
    Path("tools.json").write_text(json.dumps([x["function"] for x in TOOLS]), encoding="utf-8-sig")
    return "--tools", "tools.json"


def test_every_call_of_a_conversation_counts(entrenar, caller, answering):
    chats = [
        [*exchange("1", "a", "b"), *exchange("2", "c"), *exchange("3")],
        exchange("4", "d")[:2],
        exchange("5"),
        exchange("6"),
    ]
    # Two of the first row's three calls are right. It has an extra one, as has the third.
    answers = {"1": written("b", "a"), "2": written("x"), "3": written("y"), "4": written("d")}
    answering(answers | {"5": written("z"), "6": "No."})
    data = models.write_rows(Path("a.jsonl"), [{"messages": x, "tools": TOOLS} for x in chats])
    found = entrenar.json(
        "eval", caller, "--data", data, "--metric", "tool_call_match", "-o", "o.json"
    )
    assert found["tool_call_match"] == 3 / 6
    rows = json.loads(Path("o.json").read_text())
    assert [row["tool_call_match"] for row in rows] == [2 / 4, 1, 0, None]


def test_generate_shows_the_tools_and_parses_the_calls(
    entrenar, caller, tiny, tools, answering, monkeypatch
):
    Path("a.jsonl").write_text('{"prompt": "1"}')
    texts = [
        entrenar.json("generate", caller, "1", "--max-new-tokens=8", *x)["text"]
        for x in ((), tools)
    ]
    assert texts[0] != texts[1]
    assert "has no tools" in entrenar.refusal("generate", tiny, "1", *tools)["message"]
    answering({"1": written("a")})
    assert entrenar.json("generate", caller, "1", *tools)["tool_calls"] == [call("a")]
    entrenar.json("generate", caller, "--data", "a.jsonl", "-o", "o.jsonl", *tools)
    assert json.loads(Path("o.jsonl").read_text())["tool_calls"] == [call("a")]
    replacing = "--data", "a.jsonl", "-o", "tools.json", "--overwrite"
    assert "destroy" in entrenar.refusal("generate", caller, *tools, *replacing)["message"]
    monkeypatch.setattr("sys.stdin", io.StringIO("1\n1\n"))  # without tools, nothing is a call
    roles = [message["role"] for message in entrenar.json("chat", caller)["messages"]]
    assert roles == ["user", "assistant"] * 2
    Path("tools.json").write_text('[{"title": "tide"}]')
    assert entrenar.refusal("generate", caller, "1", *tools)["file"] == "tools.json"


def test_in_a_chat_the_lines_after_calls_are_their_results(
    entrenar, caller, tools, answering, monkeypatch
):
    answering({"0": "Hi.", "1\n2": written("a", "b"), "low": "High at a."})
    monkeypatch.setattr("sys.stdin", io.StringIO("0\n/clear\n\n1\\\r\n2\r\nhigh\nlow\n/exit\n0\n"))
    system, _, answer, *results, last = entrenar.json(
        "chat", caller, *tools, "--system", "Be brief."
    )["messages"]
    assert (system["content"], last) == (
        "Be brief.",
        {"role": "assistant", "content": "High at a."},
    )
    ids = [made.pop("id") for made in answer["tool_calls"]]
    assert answer["tool_calls"] == [call("a"), call("b")]
    assert [(x["role"], x["tool_call_id"], x["content"]) for x in results] == [
        ("tool", ids[0], "high"),
        ("tool", ids[1], "low"),
    ]


@pytest.mark.parametrize("first_capacity", [2048, 1])
def test_a_chat_computes_each_token_once_and_answers_as_generate(
    caller, monkeypatch, first_capacity
):
    monkeypatch.setattr("engine.generation.scheduler.SESSION_TOKENS", first_capacity)
    computed, real = [], KVCache.next_logits

    def next_logits(self, segments):
        computed.extend(len(segment.ids) for segment in segments)
        return real(self, segments)

    monkeypatch.setattr(KVCache, "next_logits", next_logits)
    model, costs = api.load(caller, device="cpu"), []
    chat = model.chat(max_new_tokens=4)
    for words in (40, 2, 2, 80):
        computed.clear()
        answer = chat.send(" ".join(["red"] * words))
        costs.append(sum(computed))
        assert answer == model.generate(chat.messages[:-1], max_new_tokens=4)
    assert max(costs[1:3]) < costs[0] / 2
    is_filled_again = costs[3] > 2.5 * costs[0]  # as a cache that is outgrown is
    assert is_filled_again == (first_capacity == 1)
