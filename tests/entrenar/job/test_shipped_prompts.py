"""What ships is prompted as it was trained: in transformers, in llama.cpp and in our commands."""

import json
import shutil
from pathlib import Path
from unittest import mock

import gguf
import pytest
import torch
import transformers
from tokenizers import AddedToken

from engine.data.tokenization.tokenizer import Tokenizer
from engine.models.runnable import open_runnable
from entrenar.job.job import Job
from entrenar.recipe.loading import load_recipe
from tests.support import llama_server, models, peers, tokenizers
from tests.support.models import CHATML
from tests.support.rows import turns

pytestmark = pytest.mark.slow

SYSTEM = 'Say "{{ 6 * 7 }}" %} in C:\\né,\u00a0\U0001f469\u200d\U0001f467\n\tthen stop.'
PROMPT_ENDS = "assistant\n{% endif %}"
THINK_PROMPT = CHATML.replace(PROMPT_ENDS, "assistant\n<think>\n{% endif %}")
EMPTY_THOUGHT = "{% if enable_thinking is false %}<think></think>{% endif %}"
THINK_SWITCH = CHATML.replace(PROMPT_ENDS, "assistant\n" + EMPTY_THOUGHT + "{% endif %}").replace(
    "{{ m.content }}",
    "{{ '<think></think>' if loop.last and m.role == 'assistant' else '' }}{{ m.content }}",
)
THINKS_IF_ASKED = "{{ 'Think.' if enable_thinking else 'Answer.' }}" + CHATML
NO_STOP = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
STOPS_ONCE = NO_STOP.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}")
WITH_TOOLS = "{% for x in tools %}<|im_start|>{{ x.function.name }}<|im_end|>{% endfor %}" + CHATML
TIDE = {"name": "tide", "description": "High tide", "parameters": {"type": "object"}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Vigo"}}}
TOOLS = {"tools": [{"type": "function", "function": TIDE}]}
ROWS = [turns("red", "cat"), turns("red", "cat", "blue", "dog")]
OWN_SYSTEM = {"messages": [{"role": "system", "content": "green"}, *ROWS[0]["messages"]]}
ROUND_TRIP = TOOLS | {
    "messages": [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "14:10"},
        {"role": "assistant", "content": "cat"},
    ]
}


def edit(path, **keys):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | keys))


def metadata(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def named_in_a_list(folder):
    (folder / "chat_template.jinja").unlink()
    listed = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": WITH_TOOLS}]
    edit(folder / "tokenizer_config.json", chat_template=listed)


def named_in_a_folder(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(WITH_TOOLS)


def like_llama_2(folder):
    """transformers' LlamaTokenizer drops the space that this one puts after each special token."""
    tokenizers.from_sentencepiece(folder, "legacy")
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=False)


def like_phi_3(folder):
    tokenizer = tokenizers.from_sentencepiece(folder, "legacy")
    tokenizer.add_tokens([AddedToken("<|endoftext|>", special=True)], special_tokens=True)
    tokenizer.save_pretrained(folder)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    spared = ("<unk>", "<s>", "<|endoftext|>")
    edit(
        folder / "tokenizer.json",
        added_tokens=[x | {"rstrip": x["content"] not in spared} for x in added],
    )


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    options = {"vocab_size": 448, "max_position_embeddings": 512}
    return models.save_model(tmp_path_factory.mktemp("roomy"), **options)


@pytest.fixture
def model(roomy, tmp_path):
    return Path(shutil.copytree(roomy, tmp_path / "model"))


# The model's template or a change to its folder, the recipe's data, and rows beside ROWS.
CASES = {
    "system": (CHATML, {"system": SYSTEM}, [OWN_SYSTEM]),
    "arguments": (THINK_SWITCH, {"chat_template_kwargs": {"enable_thinking": False}}, []),
    "no arguments": (THINKS_IF_ASKED, {}, []),
    "think prompt": (THINK_PROMPT, {"system": "green"}, []),
    "no stop": (NO_STOP, {}, [OWN_SYSTEM]),
    "one stop": (STOPS_ONCE, {}, []),
    "chatml": (NO_STOP, {"chat_template": "chatml", "system": "green"}, [ROUND_TRIP]),
    "list": (named_in_a_list, {}, [ROWS[0] | TOOLS]),
    "folder": (named_in_a_folder, {"system": "green"}, [ROWS[0] | TOOLS]),
    "llama 2": (like_llama_2, {}, []),
    "phi-3": (like_phi_3, {}, []),
}


@pytest.mark.parametrize("case", CASES)
def test_training_transformers_and_llama_cpp_give_the_same_ids(entrenar, examples, model, case):
    change, data, more = CASES[case]
    change(model) if callable(change) else (model / "chat_template.jinja").write_text(change)
    rows = [*ROWS, *more]
    found = examples(
        rows, model="model", data=data | {"train_on": "last"}, export=["merged", "f16"]
    )
    outcome = entrenar("train", "job.yaml", "-o", "run")
    assert outcome.status == 0, outcome.err
    assert "warning" not in outcome.err
    saved = [transformers.AutoTokenizer.from_pretrained(x) for x in ("run/adapter", "run/model")]
    with llama_server.serving("run/model-f16.gguf") as server:
        for row, example in zip(rows, found, strict=True):
            ids, messages, tools = example["input_ids"], row["messages"], row.get("tools")
            trained = [i for i, label in enumerate(example["labels"]) if label != -100]
            prompt = ids[: trained[0]]
            assert [ids[i] for i in trained].count(saved[0].eos_token_id) == 1
            for tokenizer in saved:
                render = tokenizer.apply_chat_template
                assert render(messages, tools)["input_ids"] == ids
                assert (
                    render(messages[:-1], tools, add_generation_prompt=True)["input_ids"] == prompt
                )
            request = {"tools": tools} if tools else {}
            assert llama_server.prompt_ids(server, messages[:-1], **request) == prompt
    read = open_runnable("run/model-f16.gguf").example_tokenizer().raw
    assert read.encode(read.template.render(messages, tools))[0] == ids


def test_the_system_prompt_goes_with_each_output(entrenar, recipe):
    data = {"system": "Be green.\n# Be *red*.", "val": "rows.jsonl"}
    loss = entrenar.json("train", recipe(ROWS, data=data, export=["f16"]), "-o", "run")["eval_loss"]
    for name in ("run", "run/adapter", "run/model-f16.gguf"):
        scores = entrenar.json("eval", name, "--data", "rows.jsonl")
        assert scores["loss"] == pytest.approx(loss, rel=1e-3)
    assert "\n    Be green.\n    # Be *red*.\n" in Path("run/adapter/README.md").read_text()
    assert f'SYSTEM """{data["system"]}"""\n' in Path("run/model-f16.Modelfile").read_text()

    plain = "<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\n"
    for name in ("run", "run/model-f16.gguf"):
        with mock.patch.object(
            Tokenizer, "encode", autospec=True, side_effect=Tokenizer.encode
        ) as spy:
            entrenar.json("generate", name, "red", "--system", "", "--max-new-tokens", 1)
        assert mock.call(mock.ANY, plain) in spy.call_args_list

    # Training on from it replaces the default.
    job = recipe(ROWS, data={"system": "blue"}, lora={"init_from": "run"})
    entrenar.json("train", job, "-o", "next")
    assert "green" not in Path("next/adapter/chat_template.jinja").read_text()

    sources = [{"path": "rows.jsonl", "system": x} for x in ("green", "blue")]
    entrenar.json("train", recipe(ROWS, data={"train": sources}), "-o", "mixed")
    assert Path("mixed/adapter/chat_template.jinja").read_text() == CHATML


def test_llama_server_can_still_be_asked_to_think(entrenar, model):
    (model / "chat_template.jinja").write_text(THINKS_IF_ASKED)
    entrenar.json("quantize", model, "-o", "model.gguf", "--type", "f16")
    with llama_server.serving("model.gguf") as server:
        request = {"chat_template_kwargs": {"explicit_enable_thinking": True}}
        reply = server("apply-template", messages=ROWS[0]["messages"][:1], **request)
    assert reply["prompt"].startswith("Think.")


def test_a_prompt_with_another_header_than_its_answers_is_refused(entrenar, recipe):
    Path("odd.jinja").write_text(CHATML.replace("<|im_start|>assistant", "Reply:"))
    message = entrenar.refusal("validate", recipe(data={"chat_template": "odd.jinja"}))["message"]
    assert r"with 'Reply:\n', but trains it after '<|im_start|>assistant\n'" in message


@pytest.mark.parametrize(
    ("rows", "task"),
    [
        ([{"text": "red cat"}], "sft"),
        ([{"prompt": "red", "answer": "cat"}], {"name": "grpo", "rewards": ["exact_match"]}),
    ],
)
def test_a_run_that_trains_no_rendered_answer_keeps_the_prompt(recipe, model, rows, task):
    (model / "chat_template.jinja").write_text(THINK_PROMPT)
    job = Job.prepare(load_recipe(recipe(rows, model="model", task=task)))
    assert job.setup.tokenizer.template.source == THINK_PROMPT


def test_a_file_named_chatml_wins_and_the_built_in_brings_its_tokens(entrenar, recipe, model):
    definition = (model / "tokenizer.json").read_text().replace("<|im_", "<|other_")
    (model / "tokenizer.json").write_text(definition)
    edit(model / "tokenizer_config.json", eos_token="<|other_end|>", pad_token=None)
    job = recipe([ROUND_TRIP], model="model", data={"chat_template": "chatml"})
    assert "</tool_call><|im_end|>⟧" in entrenar("validate", job, "--show", 1).out
    Path("chatml").write_text(NO_STOP)
    job = recipe(ROWS, model="model", data={"chat_template": "chatml"})
    assert "assistant:⟦ cat<|other_end|>⟧" in entrenar("validate", job, "--show", 1).out


@pytest.mark.parametrize("listed", [{}, {"added_tokens_decoder": {}}])
def test_eos_is_found_where_transformers_finds_it(examples, model, listed):
    (model / "special_tokens_map.json").write_text('{"eos_token": "<s>"}')
    edit(model / "tokenizer_config.json", **listed)
    (example,) = examples([{"text": "red"}], model="model")
    assert example["input_ids"][-1] == (2 if listed else 0)
    assert (
        example["input_ids"][-1] == transformers.AutoTokenizer.from_pretrained(model).eos_token_id
    )


@pytest.mark.parametrize("data", [{}, {"chat_template": "chatml"}])
def test_a_base_gets_the_end_of_a_turn_as_its_eos(entrenar, recipe, model, data):
    (model / "special_tokens_map.json").write_text('{"eos_token": "<s>"}')
    (model / "chat_template.jinja").write_text("{{ eos_token }}" + CHATML)
    for name in ("config.json", "generation_config.json"):
        edit(model / name, eos_token_id=0)
    job = recipe(ROWS, model="model", data=data, export=["merged"])
    example = entrenar.json("validate", job, "--show", 1)["examples"][0]
    entrenar.json("train", job, "-o", "run")
    for name in ("run/adapter", "run/model"):
        saved = transformers.AutoTokenizer.from_pretrained(name)
        assert saved.eos_token == "<|im_end|>"
        assert saved.apply_chat_template(ROWS[0]["messages"])["input_ids"] == example["input_ids"]
    assert transformers.GenerationConfig.from_pretrained("run/model").eos_token_id == [2, 0]


def test_every_template_file_is_kept(entrenar, recipe, model):
    named_in_a_folder(model)
    (model / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    adapter = models.save_adapter(model.with_name("adapter"), model)
    for _ in ("written", "replaced"):
        entrenar.json("merge", adapter, "-o", "merged", "--overwrite")
    for name in ("additional_chat_templates/tool_use.jinja", "chat_template.json"):
        assert Path("merged", name).read_text() == (model / name).read_text()
    entrenar.json("quantize", "merged", "-o", "model.gguf", "--type", "f16")
    assert metadata("model.gguf")["tokenizer.chat_template.tool_use"] == WITH_TOOLS

    shutil.rmtree(model / "additional_chat_templates")
    entrenar.json("train", recipe(ROWS, model="model", data={"system": "green"}), "-o", "run")
    for_processor = json.loads(Path("run/adapter/chat_template.json").read_text())
    assert for_processor == {"chat_template": Path("run/adapter/chat_template.jinja").read_text()}


def test_a_name_does_not_make_a_tokenizer_phi_3s(entrenar, model):
    entrenar.json("quantize", model.rename("my-PHI3-phi-3"), "-o", "model.gguf", "--type", "f16")
    text = "<|im_start|> red"
    expected = transformers.AutoTokenizer.from_pretrained("my-PHI3-phi-3")(
        text, add_special_tokens=False
    )
    assert peers.token_ids("model.gguf", text) == expected.input_ids


@pytest.mark.parametrize("pad", [None, "<|im_start|>"])
def test_a_merged_classifier_takes_a_padded_batch(entrenar, recipe, model, pad):
    edit(model / "tokenizer_config.json", pad_token=pad)
    rows = [{"text": "red", "label": "a"}, {"text": "blue dog runs near", "label": "b"}]
    job = recipe(rows, model="model", task="classify", export=["merged"])
    entrenar.json("train", job, "-o", "run")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    merged = transformers.AutoModelForSequenceClassification.from_pretrained("run/model")
    texts = [row["text"] for row in rows]
    together = merged(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    alone = torch.cat([merged(**tokenizer(x, return_tensors="pt")).logits for x in texts])
    torch.testing.assert_close(together, alone)
    assert f"pad_token_id = {tokenizer.pad_token_id}\n" in Path("run/adapter/README.md").read_text()


def test_a_run_of_format_1_goes_on_without_the_setup(entrenar, recipe, model):
    (model / "chat_template.jinja").write_text(NO_STOP)
    entrenar.json("train", recipe(ROWS, model={"path": "model", "chat_setup": "none"}), "-o", "run")
    identity = json.loads(Path("run/state.json").read_text())["identity"]
    del identity["recipe"]["model"]["chat_setup"]
    job = recipe(ROWS, model="model", export=["merged"])
    assert "chat_setup" in entrenar.refusal("train", job, "-o", "run", "--resume")["message"]
    edit("run/state.json", identity=identity, format_version=1, exact_match=None)
    entrenar.json("train", job, "-o", "run", "--resume")
    assert Path("run/model/chat_template.jinja").read_text() == NO_STOP
