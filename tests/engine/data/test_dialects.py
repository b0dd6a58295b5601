"""Rows as other tools write them: each field is read, is metadata, or is refused by name."""

import json
import random
import re
from pathlib import Path

import datasets
import pytest
import transformers

from tests.support import models
from tests.support.rows import trained_text, turns

# It prints all that a message can hold, and the tools.
FULL = (
    "{% if tools %}TOOLS {{ tools | tojson }}\n{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content | tojson if m.role == 'tool' else m.content }}"
    "{% for call in m.tool_calls %}CALL {{ call.function | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "description": "Next high tide", "parameters": SCHEMA}
TOOLS, VIGO, AT = [{"type": "function", "function": TIDE}], {"port": "Vigo"}, {"at": "14:10"}
CALL = {"name": "tide", "arguments": VIGO}


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def calling(arguments=VIGO, content="", **keys):
    call = {"id": "a1b2c3d4e", "type": "function", "function": CALL | {"arguments": arguments}}
    return said("assistant", content, tool_calls=[call], **keys)


def sharegpt(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


SYSTEM, ASK, ANSWER = said("system", "Be brief."), said("user", "When?"), said("assistant", "Two.")
THOUGHT = {"reasoning_content": "Look it up."}
ROUND_TRIP = [SYSTEM, ASK, calling(content="Wait.", **THOUGHT), said("tool", AT), ANSWER]

ROUND_TRIPS = {
    "openai": {
        "messages": [
            said("developer", [{"type": "text", "text": "Be brief."}]),
            ASK | {"name": "ann", "timestamp": "2025-01-01 10:00", "helpfulness": 1},
            calling(json.dumps(VIGO), "Wait.", reasoning="Look it up.", refusal=None),
            said("tool", AT, tool_call_id="a1b2c3d4e"),
            ANSWER | {"annotations": [], "weight": 1},
        ],
        "tools": TOOLS,
        "parallel_tool_calls": False,
    },
    "legacy functions": {
        "messages": [
            *(SYSTEM, ASK),
            said("assistant", "Wait.", function_call=CALL, thinking="Look it up."),
            *(said("function", AT, name="tide"), ANSWER),
        ],
        "functions": [TIDE],
    },
    "encoded twice": {
        "messages": json.dumps(
            [
                *(SYSTEM | {"tools": json.dumps([TIDE])}, ASK),
                calling(json.dumps(json.dumps(VIGO)), "Wait.", **THOUGHT),
                *(json.dumps(said("tool", AT)), ANSWER),
            ]
        )
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "tide", "description": "Next high tide", "input_schema": SCHEMA}],
        "messages": [
            ASK,
            said(
                "assistant",
                [
                    {"type": "thinking", "thinking": "Look it up.", "signature": "c2ln"},
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "t1", "name": "tide", "input": VIGO},
                ],
            ),
            said("user", [{"type": "tool_result", "tool_use_id": "t1", "content": AT}]),
            ANSWER,
        ],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "Be brief."}],
        "toolConfig": {
            "tools": [
                {
                    "toolSpec": {
                        "name": "tide",
                        "description": "Next high tide",
                        "inputSchema": {"json": SCHEMA},
                    }
                }
            ]
        },
        "messages": [
            said("user", [{"text": "When?"}]),
            said(
                "assistant",
                [
                    {"reasoningContent": {"reasoningText": {"text": "Look it up."}}},
                    {"text": "Wait."},
                    {"toolUse": {"toolUseId": "t1", "name": "tide", "input": VIGO}},
                ],
            ),
            said("user", [{"toolResult": {"toolUseId": "t1", "content": [{"json": AT}]}}]),
            said("assistant", [{"text": "Two."}]),
        ],
    },
    "vertex": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [TIDE]}],
        "contents": [
            {"role": "user", "parts": [{"text": "When?"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Look it up.", "thought": True},
                    {"text": "Wait."},
                    {"functionCall": {"name": "tide", "args": VIGO}},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": AT}}]},
            {"role": "model", "parts": [{"text": "Two."}]},
        ],
    },
    "ms-swift": {
        "tools": json.dumps(TOOLS),
        "messages": [
            *(SYSTEM, ASK, said("assistant", "Wait.", **THOUGHT)),
            *(said("tool_call", json.dumps(CALL)), said("tool_response", AT), ANSWER),
        ],
    },
    "olmo": {
        "messages": [
            *(SYSTEM | {"functions": json.dumps(TOOLS)}, ASK | {"function_calls": None}),
            said("assistant", "Wait.", function_calls='tide(port="Vigo")', **THOUGHT),
            *(said("environment", AT), ANSWER),
        ]
    },
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    return str(models.save_model(folder, template=FULL, max_position_embeddings=2048))


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture
def with_template():
    def write(source, **data):
        Path("own.jinja").write_text(source)
        return {"chat_template": "own.jinja", **data}

    return write


@pytest.mark.parametrize("dialect", ROUND_TRIPS)
def test_each_dialect_gives_the_ids_of_transformers(examples, model, tokenizer, dialect):
    (example,) = examples([ROUND_TRIPS[dialect]], model=model)
    assert example["input_ids"] == tokenizer.apply_chat_template(ROUND_TRIP, TOOLS)["input_ids"]
    call = f"<think>Look it up.</think>Wait.CALL {json.dumps(CALL)}<|im_end|>"
    assert trained_text(tokenizer, example) == f"{call}Two.<|im_end|>"


def test_parquet_from_datasets_is_read_as_its_json_lines(entrenar, recipe, model, tmp_path):
    mixed = turns("12", [{"type": "text", "text": "cat"}]), turns('{"a": 1}', "dog")
    for rows in ([{"messages": ROUND_TRIP, "tools": TOOLS}], mixed):
        expected = entrenar.json("validate", recipe(list(rows), model=model), "--show", 2)
        read = datasets.Dataset.from_json("rows.jsonl", cache_dir=tmp_path / str(len(rows)))
        read.to_parquet("rows.parquet")
        job = recipe(model=model, data={"train": "rows.parquet"})
        assert entrenar.json("validate", job, "--show", 2) == expected


def parts(*pairs, key="train"):
    return [{"type": "text", "text": text, key: flag} for text, flag in pairs]


def corrected(**mask):
    return {"messages": [ASK, said("assistant", "Six.", **mask), ASK, said("assistant", "Ten.")]}


SAME = [
    ({"prompt": "Say.", "input": "boat", "completion": "b"}, turns("Say.\n\nboat", "b")),
    ({"instruction": "a", "input": float("nan"), "output": "b"}, turns("a", "b")),
    ({"system_prompt": "c", "prompt": "a", "completion": "b"}, turns("a", "b") | {"system": "c"}),
    (turns("a", "b")["messages"], turns("a", "b")),
    (
        {"messages": [said("user", [{"type": "text", "value": "a"}], loss_weight=0.0), ANSWER]},
        turns("a", "Two."),
    ),
    (
        {
            "conversations": sharegpt(
                ("human", "When?"),
                ("function_call", f"<think>\nSo.\n</think>\n\n{json.dumps(CALL)}"),
            )
        },
        {"messages": [ASK, calling(reasoning_content="So.")]},
    ),
    ({"prompt": json.dumps([ASK]), "completion": json.dumps([ANSWER])}, turns("When?", "Two.")),
    ({"prompt": "a", "completion": json.dumps(ANSWER)}, turns("a", json.dumps(ANSWER))),
    ({"messages": f"[{ASK}\n {ANSWER}]"}, turns("When?", "Two.")),  # as NumPy prints them
    (turns("a", "b") | {"reasoning": "off", "loss": 1.2, "label": True}, turns("a", "b")),
    (turns("a", "b") | {"chat_template_kwargs": {"enable_thinking": False}}, turns("a", "b")),
    ({"instruction": "a", "output": "b", "prompt": "### Task: a"}, turns("a", "b")),
    (
        {
            "messages": [
                ASK | {"content_length": 5},
                ANSWER | {"prefix": False, "more": {"a": None}},
            ]
        },
        turns("When?", "Two."),
    ),
    # The extra columns of no_robots, Alpaca, UltraFeedback, NuminaMath, WildChat and Wikipedia.
    (turns("a", "b") | {"prompt": "a", "prompt_id": "7f", "category": "Chat"}, turns("a", "b")),
    ({"instruction": "a", "output": "b", "text": "Below is a task. a b"}, turns("a", "b")),
    (turns("a", "b") | {"chosen": [ANSWER], "rejected": [ASK], "score": 2}, turns("a", "b")),
    (turns("a", "b") | {"problem": "c d", "solution": "e f", "images": []}, turns("a", "b")),
    (
        {
            "messages": [
                ASK | {"country": "Costa Rica", "toxic": False, "turn_identifier": 1},
                ANSWER,
            ]
        },
        turns("When?", "Two."),
    ),
    ({"text": "a b", "title": "c d", "url": "e", "weight": 1}, {"text": "a b"}),
    (turns("Why a b?", "c") | {"context": "a  b"}, turns("Why a b?", "c")),
    (
        {"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]},
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
    ),
]


def test_other_spellings_and_harmless_columns_give_the_plain_rows_tokens(examples, model):
    written, plain = zip(*SAME, strict=True)
    assert examples(list(written), model=model) == examples(list(plain), model=model)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_list_of_messages_on_each_line(entrenar, recipe, examples, name):
    rows = [turns("a", "b"), turns("c", "d")]
    models.write_rows(Path(name), [row["messages"] for row in rows])
    found = entrenar.json("validate", recipe(data={"train": name}), "--show", 2)["examples"]
    assert found == examples(rows)


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
def test_masked_turns_and_parts_are_not_trained(examples, model, tokenizer, train_on):
    masks = {"weight": 0, "loss_weight": 0.0, "masked": True, "loss_mask": 0, "trainable": False}
    rows = [
        corrected(**{key: value}) for key, value in (masks | {"train": False, "loss": 0}).items()
    ]
    detail = {"begin_offset": 5, "end_offset": 8, "train": True}
    rows += [
        corrected(train_detail=[{"begin_offset": 0, "end_offset": 3, "train": False}]),
        {"messages": [ASK, said("assistant", "Six. Ten. Six.", training_detail=[detail])]},
        turns("When?", parts(("Six.", False), (" Ten.", True))),
        turns("When?", parts(("Six. ", 0), ("Ten.", 1), key="weight")),
        turns("When?", parts(("Ten.", True), (" Six.", False))),
        {"messages": [ASK, said("assistant", "Ten."), ASK, said("assistant", "Six.", weight=0)]},
    ]
    for example in examples(rows, model=model, data={"train_on": train_on}):
        trained = trained_text(tokenizer, example)
        assert "Six." in tokenizer.decode(example["input_ids"])
        assert not {*"Sx"} & {*trained}
        if train_on == "all":
            assert "When?" in trained
        else:
            assert trained.replace(" ", "") == "Ten.<|im_end|>"


REFUSED = [
    (turns("<image>a", "b") | {"images": ["boat.jpg"]}, "images", "only text"),
    ({"text": "fine rope", "label": "good"}, "label", "task"),
    ({"text": "a", "response": "b"}, "response", "completion: response"),
    ({"text": "a", "role": "prompter", "parent_id": None}, "role", "list of messages"),
    (turns("a", "b", "c") | {"response": "b"}, "response", "completion: response"),
    ({"instruction": "a", "context": "b", "output": "c"}, "context", "input: context"),
    ({"prompt": "a", "completion": "b", "reasoning": "c"}, "reasoning", "left out"),
    ({"prompt": "a", "completion": "b", "label": 0}, "label", "bad answer"),
    ({"prompt": "a", "completion": "b", "label": 0.0}, "label", "bad answer"),
    ({"instruction": "a", "output": "b", "kto_tag": False}, "kto_tag", "bad answer"),
    ({"messages": [ASK, ANSWER | {"label": 0}]}, "label", "nothing reads"),
    (turns("a", "b") | {"instructions": "Shout."}, "instructions", "system: instructions"),
    (turns("a", "b") | {"context": "c"}, "context", "write it into"),
    (turns([{"type": "image"}, {"text": "a"}], "b"), "image", "only text"),
    ({"prompt": "a", "completion": "b", "weight": 0}, "weight", "cannot be weighted"),
    ({"messages": [SYSTEM, ASK, ANSWER], "system": "Shout."}, "system", "left out"),
    (turns("a", "b") | {"tools": TOOLS}, "tools", "ignores tools"),
    (turns("a", "b") | {"chat_template_kwargs": {"tone": "dry"}}, "chat_template_kwargs", "'tone'"),
    ({"messages": [ASK, ANSWER | THOUGHT]}, "reasoning_content", "data.chat_template"),
    ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, "weight", "0 or 1"),
    ({"messages": [ASK | {"train": True}, ANSWER]}, "train", "data.train_on"),
    (
        {"messages": [ASK, ANSWER | {"train_detail": [{"train": False}]}]},
        "train_detail",
        "begin_offset",
    ),
    ({"messages": [ASK, ANSWER | {"is_good": False}]}, "is_good", "nothing reads"),
    ({"messages": [ASK | {"image_url": "a.png"}, ANSWER]}, "image_url", "nothing reads"),
    ({"messages": [ASK, ANSWER | {"keep": 0}]}, "keep", "nothing reads"),
    ({"messages": [ASK | {"attachment": "A table."}, ANSWER]}, "attachment", "nothing reads"),
    (turns("a", [{"type": "text", "text": "b", "hidden": True}]), "hidden", "nothing reads"),
]


@pytest.mark.parametrize(("row", "field", "cause"), REFUSED, ids=[x[1] for x in REFUSED])
def test_what_would_be_left_out_is_refused_with_the_key_that_settles_it(
    entrenar, recipe, row, field, cause
):
    error = entrenar.refusal("validate", recipe([turns("a", "b"), row]))
    assert error["line"] == 2
    assert cause in error["message"]
    assert f"{{{field}: null}}" in error["message"]
    assert entrenar.json("validate", "job.yaml", "--set", f"data.columns.{field}=null")["rows"] == 2


def test_a_field_is_ignored_by_flag_and_only_if_it_is_there(entrenar, recipe, tiny):
    job = recipe([{"prompt": "a", "context": "b", "completion": "c"}])
    for command in (["eval", tiny], ["generate", tiny, "-o", "out.jsonl", "--max-new-tokens", 1]):
        call = [*command, "--data", "rows.jsonl"]
        assert "--column context=null" in entrenar.refusal(*call)["message"]
        assert entrenar(*call, "--column", "context=null").status == 0
    error = entrenar.refusal("validate", job, "--set", "data.columns={context: null, lable: null}")
    assert "no row or message has a field 'lable'" in error["message"]


KNOT, ROPE = said("assistant", "<think>\nSo.</think>Knot."), said("assistant", "<think>\nRope.")
PAIRS = [
    {"messages": [SYSTEM, ASK], "chosen": KNOT["content"], "rejected": ROPE["content"]},
    {"messages": [SYSTEM, ASK, KNOT], "prompt": "When?", "chosen": KNOT, "rejected": ROPE},
    {"messages": [SYSTEM, ASK, KNOT], "rejected_response": ROPE["content"]},
    {"messages": [SYSTEM, ASK, KNOT], "rejected_messages": [SYSTEM, ASK, ROPE]},
    {"messages": json.dumps([SYSTEM, ASK]), "chosen": json.dumps(KNOT), "rejected": str(ROPE)},
    {
        "messages": [SYSTEM, ASK, KNOT],
        "chosen": [SYSTEM, ASK, KNOT],
        "rejected": [SYSTEM, ASK, ROPE],
    },
    {
        "input": {"messages": [SYSTEM, ASK], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [KNOT],
        "non_preferred_output": [ROPE],
    },
    {
        "conversations": sharegpt(("system", "Be brief."), ("human", "When?")),
        "chosen": {"from": "gpt", "value": KNOT["content"]},
        "rejected": {"from": "gpt", "value": ROPE["content"]},
    },
]


def test_each_dialect_of_pairs_keeps_its_prompt(examples, tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    expected = [models.label(tokenizer, [SYSTEM, ASK, answer]) for answer in (KNOT, ROPE)]
    found = [(x["input_ids"], x["labels"]) for x in examples(PAIRS, task="dpo")]
    assert found == expected * len(PAIRS)


@pytest.mark.parametrize(
    ("task", "row", "field"),
    [
        ("dpo", {"messages": [ASK], "input": "A book.", "chosen": "a", "rejected": "b"}, "input"),
        ("dpo", {"prompt": "Why?", "chosen": [ASK, KNOT], "rejected": [ASK, ROPE]}, "prompt"),
        (
            "dpo",
            {"prompt": [ASK], "messages": [SYSTEM], "chosen": "a", "rejected": "b"},
            "messages",
        ),
        ("grpo", {"prompt": "Who?", "context": "Bob did.", "answer": "Bob"}, "context"),
        ("regress", {"text": "a", "passage": "b", "label": 1}, "passage"),
    ],
)
def test_the_other_tasks_leave_nothing_out_either(entrenar, recipe, task, row, field):
    assert f"{{{field}: null}}" in entrenar.refusal("validate", recipe([row], task=task))["message"]
    entrenar.json("validate", "job.yaml", "--set", f"data.columns.{field}=null")


def test_flags_on_questions_need_train_on_all_and_keep_the_answers_masks(examples, tokenizer):
    row = corrected(weight=0)
    row["messages"][0] = ASK | {"weight": 1}
    (example,) = examples([row], data={"train_on": "all"})
    trained = trained_text(tokenizer, example)
    assert ("When?" in trained, "Six" in trained) == (True, False)


def test_a_masked_call_is_refused_and_a_masked_answer_is_no_reference(entrenar, recipe, model):
    call = {"type": "tool_use", "name": "tide", "input": VIGO, "train": False}
    assert "whole turn" in entrenar.refusal("validate", recipe([turns("a", [call])]))["message"]
    job = recipe([{"messages": [ASK, ANSWER | {"weight": 0}], "answer": "42"}], task="grpo")
    assert 'answer "42"' in entrenar("validate", job, "--show", 1).out


def test_what_every_row_sets_is_the_saved_templates_default(entrenar, recipe, with_template):
    data = with_template("{{ tone }} {{ mood }}" + models.CHATML, system="Unused.")
    rows = [
        {"messages": [SYSTEM, ASK, ANSWER], "chat_template_kwargs": {"tone": "dry", "mood": mood}}
        for mood in ("glad", "sad")
    ]
    entrenar.json("train", recipe(rows, data=data))
    saved = transformers.AutoTokenizer.from_pretrained("runs/job/adapter")
    assert saved.apply_chat_template([ASK], tokenize=False).startswith("dry <|im_start|>user")


def test_a_prefill_is_part_of_the_prompt(entrenar, recipe, tiny):
    prompt = [ASK, said("assistant", "Step by step:")]
    job = recipe([{"prompt": prompt, "answer": "42"}], task="grpo")
    assert 'answer "42"' in entrenar("validate", job, "--show", 1).out
    (example,) = entrenar.json("validate", job, "--show", 1)["examples"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    expected = tokenizer.apply_chat_template(prompt, continue_final_message=True)["input_ids"]
    assert example["input_ids"] == expected


def test_a_rows_template_variables_win_over_the_recipes(examples, tokenizer, with_template):
    source = "{{ 'plain' if enable_thinking is false else 'think' }} {{ tone }}" + models.CHATML
    data = with_template(source, chat_template_kwargs={"tone": "dry"})
    own = {"enable_thinking": False, "tone": "salty", "xml_tools": []}
    found = examples([turns("a", "b") | {"chat_template_kwargs": own}, turns("a", "b")], data=data)
    texts = [tokenizer.decode(x["input_ids"]).partition("<")[0] for x in found]
    assert texts == ["plain salty", "think dry"]


@pytest.mark.parametrize(
    ("printed", "message", "expected"),
    [
        (
            "'CALL ' + m.tool_calls[0].function.arguments",
            calling('{"port":"Vigo"}'),
            '{"port":"Vigo"}',
        ),
        ("m.tool_calls[0].function.arguments", calling(), json.dumps(VIGO)),
        (
            "m.tool_calls[0].function.arguments | tojson",
            calling('{"port":"Vigo"}'),
            json.dumps(VIGO),
        ),
        (
            "m.content | tojson",
            said("tool", [{"type": "high"} | AT]),
            '[{"type": "high", "at": "14:10"}]',
        ),
        ("m.content", said("tool", AT), json.dumps(AT)),
        ("'RESULT ' + m.content", said("tool", AT), json.dumps(AT)),
    ],
)
def test_objects_are_printed_as_json_once(
    examples, tokenizer, with_template, printed, message, expected
):
    is_result = message["role"] == "tool"
    condition = "m.role == 'tool'" if is_result else "m.tool_calls"
    source = (
        "{% for m in messages %}{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}{% endif %}"
        f"{{{{ {printed} if {condition} else m.content }}}}"
        "<|im_end|>{% endfor %}"
    )
    messages = [ASK, calling(), message, ANSWER] if is_result else [ASK, message]
    rows = [{"messages": messages}]
    (example,) = examples(rows, data=with_template(source, train_on="last"))
    assert expected + "<|im_end|>" in tokenizer.decode(example["input_ids"])


@pytest.mark.parametrize("marker", ["<|im_end|>", "<|im_start|>", "<s>"])
def test_a_special_token_in_a_message_is_refused_or_is_what_the_key_says(
    entrenar, recipe, examples, tiny, marker
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    rows = [turns("red", f"cat {marker} dog"), turns(f"red {marker}", "cat")]
    error = entrenar.refusal("validate", recipe(rows))
    assert (error["line"], marker in error["message"]) == (1, True)
    assert "data.special_tokens" in error["message"]
    for row, example in zip(rows, examples(rows, data={"special_tokens": "token"}), strict=True):
        assert example["input_ids"] == tokenizer.apply_chat_template(row["messages"])["input_ids"]
    example, whole = examples([rows[0], {"text": marker}], data={"special_tokens": "text"})
    text = tokenizer(f"cat {marker} dog", add_special_tokens=False, split_special_tokens=True)
    assert [x for x in example["labels"] if x != -100] == [*text.input_ids, tokenizer.eos_token_id]
    assert tokenizer.decode(example["input_ids"]) == tokenizer.apply_chat_template(
        rows[0]["messages"], tokenize=False
    )
    assert tokenizer.decode(whole["input_ids"], skip_special_tokens=True) == marker


def test_a_text_that_brings_the_templates_bos_gets_one(examples, with_template):
    data = with_template(
        "{{ bos_token }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    first, second = examples([turns("<s>red", "cat"), turns("red", "cat")], data=data)
    assert first == second


def test_no_text_of_an_accepted_row_is_absent_from_its_tokens(
    entrenar, recipe, model, tokenizer, with_template
):
    """Rows have unique words under random keys, and each template leaves some kinds out."""
    choose, words = random.Random(0), (f"w{number}x" for number in range(10**6))
    templates = [
        FULL,
        models.CHATML,
        FULL.replace("in messages", "in messages if m.role != 'system'"),
        FULL.replace("else m.content", "else m.content[:6]"),
        FULL.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
    ]

    def message(role):
        texts = [" ".join(next(words) for _ in range(choose.choice([1, 1, 2]))) for _ in "ab"]
        key = choose.choice(["text", "value", "content"])
        found = said(role, choose.choice([texts[0], [{"type": "text", key: x} for x in texts]]))
        if choose.random() < 0.1:
            found[choose.choice(["note", "thinking", "value", "context"])] = next(words)
        return found

    def row():
        messages = [message("system")] * choose.randint(0, 1) + [message("user")]
        if choose.random() < 0.3:
            calls = [
                CALL | {"arguments": {"port": next(words)}} for _ in range(choose.randint(1, 2))
            ]
            messages += [said("assistant", "", tool_calls=calls), message("tool")]
        found = {"messages": [*messages, message("assistant")]}
        names = ["system", "system_prompt", "context", "reasoning", "documents"]
        return found | {name: next(words) for name in names if choose.random() < 0.08}

    accepted = 0
    for source in templates:
        rows = [row() for _ in range(18)]
        sections = {"model": model, "data": with_template(source)}
        outcome = entrenar("validate", recipe(rows, **sections), "--json")
        error = json.loads(outcome.out).get("error", {"line": 0, "message": ""})
        bad = {error["line"], *map(int, re.findall(r"line (\d+):", error["message"]))}
        good = [x for line, x in enumerate(rows, 1) if line not in bad]
        found = entrenar.json("validate", recipe(good, **sections), "--show", 99) if good else {}
        for written, example in zip(good, found.get("examples", []), strict=True):
            kept = re.findall(r"w\d+x", tokenizer.decode(example["input_ids"]))
            assert set(re.findall(r"w\d+x", json.dumps(written))) == set(kept), written
        accepted += len(good)
    assert 25 < accepted < 75
