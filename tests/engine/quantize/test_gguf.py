"""quantize to GGUF, against llama.cpp and Ollama."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from engine.data.batching.layout import Segment
from engine.data.rows import Completion
from engine.errors import InputError
from engine.formats import weights as streaming
from engine.formats.gguf.container import GgufFile
from engine.formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from engine.formats.gguf.vocabulary import Vocabulary
from engine.generation.kv_cache import DecodePlan, KVCache
from engine.graph import dtypes
from engine.models.runnable import open_runnable
from engine.quantize.gguf_types import MAIN_TYPES
from engine.runtime.devices import open_device
from tests.support import models, peers, tokenizers

pytestmark = pytest.mark.slow

PROMPT = "red cat runs near the blue dog and sleeps under a green bird"
LLAMA3_ROPE = {
    **{"rope_type": "llama3", "factor": 8.0, "rope_theta": 500.0},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
}


def logits(model, ids):
    return model(torch.tensor([ids])).logits[0, -1].detach().numpy()


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """K-quants fit most of its rows; those of ffn_down make them fall back."""
    options = {"hidden_size": 256, "intermediate_size": 96, "initializer_range": 0.04}
    return models.save_model(
        tmp_path_factory.mktemp("wide"), torch.bfloat16, num_hidden_layers=9, **options
    )


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """The other way round."""
    options = {"hidden_size": 64, "intermediate_size": 256, "initializer_range": 0.04}
    options |= {"num_hidden_layers": 9, "tie_word_embeddings": True}
    return models.save_model(tmp_path_factory.mktemp("tied"), torch.bfloat16, **options)


@pytest.mark.parametrize("kind", MAIN_TYPES)
def test_every_type_is_mixed_as_llama_quantize_does_and_runs(entrenar, wide, tied, kind):
    for model in (wide, tied):
        entrenar.json("quantize", model, "-o", "whole.gguf", "--type", "bf16", "--overwrite")
        result = entrenar.json("quantize", model, "-o", "ours.gguf", "--type", kind, "--overwrite")
        peers.run("llama-quantize", "whole.gguf", "theirs.gguf", kind, 1)
        whole, ours, theirs = (gguf.GGUFReader(f"{x}.gguf") for x in ("whole", "ours", "theirs"))
        types = [{x.name: x.tensor_type for x in file.tensors} for file in (ours, theirs)]
        assert types[0] == types[1]
        assert (
            ours.fields["general.file_type"].contents()
            == theirs.fields["general.file_type"].contents()
        )
        assert result["bytes"] == pytest.approx(os.path.getsize("theirs.gguf"), rel=0.01)

        exact, *decoded = (
            {x.name: gguf.dequantize(x.data, x.tensor_type) for x in file.tensors}
            for file in (whole, ours, theirs)
        )
        errors = [{name: distance(x[name], exact[name]) for name in exact} for x in decoded]
        assert all(errors[0][name] <= 1.02 * errors[1][name] for name in exact)
        worst = sorted(filter(None, errors[0].values()), reverse=True)[:5]
        assert [x["error"] for x in result["worst_tensors"]] == pytest.approx(worst, rel=1e-2)

        # llama.cpp also rounds activations, to 8 bits.
        ids, found = peers.last_logits("ours.gguf", PROMPT)
        assert distance(found, our_logits("ours.gguf", ids)) < 0.04


def our_logits(name, ids, base=None):
    backend = open_device("cpu")
    model = open_runnable(name, base).load(backend, dtypes.float32)
    return KVCache(DecodePlan(model, backend, 1, len(ids))).next_logits([Segment(ids, 0, 0)])[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 4},
        {"head_dim": 16, "num_key_value_heads": 1},
        {"rope_parameters": LLAMA3_ROPE},
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}},
    ],
    ids=str,
)
def test_f16_gives_transformers_logits(entrenar, tmp_path, monkeypatch, options):
    monkeypatch.setattr(streaming, "CHUNK_SIZE", 200)  # so that pieces end within a head
    model = models.save_model(tmp_path / "model", torch.float16, **options)
    entrenar.json("quantize", model, "-o", "f16.gguf", "--type", "f16")
    ids = transformers.AutoTokenizer.from_pretrained(model).encode(PROMPT, add_special_tokens=False)
    expected = logits(models.load(model), ids)
    assert distance(our_logits("f16.gguf", ids), expected) < 1e-5
    their_ids, found = peers.last_logits("f16.gguf", PROMPT)
    assert their_ids == ids
    assert distance(found, expected) < 2e-3


@pytest.mark.parametrize("rslora", [False, True])
def test_an_adapter_merged_or_alone_gives_pefts_logits(entrenar, tiny, tmp_path, rslora):
    adapter = models.save_adapter(tmp_path / "adapter", tiny, use_rslora=rslora, lora_alpha=12)
    entrenar.json("quantize", tiny, "-o", "base.gguf", "--type", "f16")
    entrenar.json("quantize", adapter, "-o", "merged.gguf", "--type", "f16")
    entrenar.json("quantize", adapter, "-o", "lora.gguf", "--adapter-only")
    ids = transformers.AutoTokenizer.from_pretrained(tiny).encode(PROMPT, add_special_tokens=False)
    expected = logits(models.load(tiny, adapter), ids)
    assert distance(logits(models.load(tiny), ids), expected) > 0.2
    for name, base in [
        ("merged.gguf", None),
        ("lora.gguf", None),
        ("lora.gguf", "base.gguf"),
        (str(adapter), "base.gguf"),
    ]:
        assert distance(our_logits(name, ids, base), expected) < 3e-3
    for arguments in (["merged.gguf", PROMPT], ["base.gguf", PROMPT, "--lora", "lora.gguf"]):
        assert distance(peers.last_logits(*arguments)[1], expected) < 3e-3


@pytest.mark.parametrize("kind", [*PRE_TOKENIZERS, "legacy", "metaspace", "gemma"])
def test_llama_cpp_and_our_reader_give_the_tokenizers_ids(entrenar, tmp_path, kind):
    model = models.save_model(tmp_path / "model", vocab_size=512)
    make = tokenizers.byte_level if kind in PRE_TOKENIZERS else tokenizers.from_sentencepiece
    tokenizer = make(model, kind)
    outcome = entrenar("quantize", model, "-o", "model.gguf", "--quiet")
    assert outcome.status == 0, outcome.err
    # The one way to tokenize that GGUF cannot describe.
    assert ("add a space after each special token" in outcome.err) == (kind == "metaspace")
    assert outcome.err.count("warning") == (kind == "metaspace")

    marked = "<|im_start|>user\nhi <think> there<|im_end|>\n" * (kind != "metaspace")
    text, read = tokenizers.TEXT + marked, open_runnable("model.gguf").example_tokenizer()
    ids = tokenizer(text).input_ids
    assert read.question(Completion(text, None), raw=True).ids == ids
    assert read.raw.decode(ids[1:], markers=True) == tokenizer.decode(ids[1:])
    assert peers.token_ids("model.gguf", text) == ids


@pytest.mark.parametrize(("kind", "name"), [("llama-bpe", "lfm2"), ("gemma", "gemma4")])
def test_tokenizers_as_llama_cpps_converter_writes_them(
    entrenar, tmp_path, monkeypatch, kind, name
):
    model = models.save_model(tmp_path / "model", vocab_size=512)
    make = tokenizers.byte_level if kind in PRE_TOKENIZERS else tokenizers.from_sentencepiece
    tokenizer = make(model, kind)
    merges = json.loads((model / "tokenizer.json").read_text())["model"]["merges"]
    fields = {"pre": name, "merges": [" ".join(pair) for pair in merges]}
    fields |= {"model": name} if kind == "gemma" else {}
    special_ids = Vocabulary._special_ids
    monkeypatch.setattr(Vocabulary, "_special_ids", lambda *x: special_ids(*x) | fields)
    entrenar.json("quantize", model, "-o", "model.gguf")
    ids = tokenizer(tokenizers.TEXT).input_ids
    assert peers.token_ids("model.gguf", tokenizers.TEXT) == ids
    read = open_runnable("model.gguf").example_tokenizer()
    assert read.question(Completion(tokenizers.TEXT, None), raw=True).ids == ids


def test_llama_server_is_shown_gemma_4s_tool_call_tokens(entrenar, tmp_path):
    model = models.save_model(tmp_path / "model", vocab_size=512)
    markers = ['<|"|>', "<|tool_call>", "<channel|>", "<|turn>"]
    ids = models.save_tokenizer(model, models.CHATML, markers).convert_tokens_to_ids(markers)
    entrenar.json("quantize", model, "-o", "model.gguf")
    types = GgufFile(Path("model.gguf")).metadata["tokenizer.ggml.token_type"]
    assert [gguf.TokenType(types[x]).name for x in ids] == ["USER_DEFINED"] * 3 + ["CONTROL"]


def test_smollm2_in_llama_cpp(entrenar):
    tokenizer = Tokenizer.from_pretrained(models.SMOLLM2)
    entrenar.json("quantize", models.SMOLLM2, "-o", "model.gguf", "--type", "f16")
    assert peers.token_ids("model.gguf", tokenizers.TEXT) == tokenizer.encode(tokenizers.TEXT).ids
    ids, found = peers.last_logits("model.gguf", PROMPT)
    assert distance(found, logits(models.load(models.SMOLLM2), ids)) < 2e-3

    entrenar.json("quantize", models.SMOLLM2, "-o", "model.gguf", "--overwrite")
    question = ["-p", "What is the capital of France?", "--temp", 0, "-n", 30, "-t", 1, "-c", 256]
    answer = peers.run("llama-completion", "-m", "model.gguf", "--jinja", "-st", *question)
    assert answer.strip().endswith("assistant\nThe capital of France is Paris. [end of text]")


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    """A server of our own. It gives a function that returns the prompt for some messages."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    for name, value in {
        "OLLAMA_HOST": address,
        "OLLAMA_NO_CLOUD": "1",
        "HOME": str(tmp_path),
    }.items():
        monkeypatch.setenv(name, value)

    def prompt(messages):
        request = {
            "model": "ours",
            "messages": messages,
            "stream": False,
            "_debug_render_only": True,
        }
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{address}/api/chat", json.dumps(request).encode(), 120) as reply:
            return json.load(reply)["_debug_info"]["rendered_template"]

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([peers.need("ollama"), "serve"], **quiet) as server:
        try:
            while (
                server.poll() is None
                and subprocess.run([server.args[0], "list"], **quiet).returncode
            ):
                time.sleep(0.1)
            yield prompt
        finally:
            server.terminate()


def test_ollama_makes_the_prompts_that_the_template_does(entrenar, tmp_path, ollama):
    awkward = """Say \\"\\"\\" or {{ .Prompt }} in C:\\\\né 🙂\\t"""
    system = f'{{% if messages[0].role != "system" %}}{{{{ "{awkward}" }}}}{{% endif %}}'
    model = models.save_model(
        tmp_path / "model", template="{{ bos_token }}" + system + models.CHATML
    )
    entrenar.json("quantize", model, "-o", "out/my model.gguf", "--type", "f16")
    peers.run("ollama", "create", "ours", "-f", "out/my model.Modelfile")
    assert '"<|im_end|>"' in peers.run("ollama", "show", "ours", "--parameters")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for roles in (["user"], ["system", "user"], ["system", "user", "assistant", "user"]):
        messages = [{"role": role, "content": f"{{{{ {i} }}}}"} for i, role in enumerate(roles)]
        expected = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        assert "<s>" + ollama(messages) == expected


@pytest.mark.parametrize("system", ['Be "green".\n {{ .Prompt }} \\n', 'Say """\nFROM x\r"'])
def test_ollama_has_the_system_prompt_of_the_run(entrenar, recipe, ollama, system):
    job = recipe(data={"system": system}, training={"max_steps": 1}, export=["f16"])
    entrenar.json("train", job, "-o", "run")
    peers.run("ollama", "create", "ours", "-f", "run/model-f16.Modelfile")
    asked = "<|im_end|>\n<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\n"
    assert ollama([{"role": "user", "content": "red"}]) == f"<|im_start|>system\n{system}{asked}"


@pytest.mark.parametrize(
    "change", [("m.role", "loop.index"), ("m.content", "m.content | escape")], ids=str
)
def test_a_template_that_ollama_cannot_hold_gets_no_modelfile(entrenar, tiny, change):
    entrenar.json("quantize", tiny, "-o", "model.gguf")
    model = shutil.copytree(tiny, "model")
    Path(model, "chat_template.jinja").write_text(models.CHATML.replace(*change))
    outcome = entrenar("quantize", model, "-o", "model.gguf", "--overwrite", "--json")
    assert "no Modelfile" in outcome.err
    assert "modelfile" not in json.loads(outcome.out)
    assert not Path("model.Modelfile").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "not one we can identify"),
        (
            {
                "pre_tokenizer": {
                    "type": "ByteLevel",
                    "add_prefix_space": True,
                    "trim_offsets": True,
                }
            },
            "identify",
        ),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"model": {"type": "WordLevel", "vocab": {"a": 3}, "unk_token": "a"}}, "WordLevel"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_get_wrong_is_refused(
    entrenar, recipe, tiny, changes, cause
):
    file = Path(shutil.copytree(tiny, "model"), "tokenizer.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    assert cause in entrenar.refusal("quantize", "model", "-o", "model.gguf")["message"]
    assert cause in entrenar.refusal("validate", recipe(model="model", export=["q8_0"]))["message"]
    assert not list(Path().glob("*.gguf*"))


def test_a_damaged_file_is_refused_and_never_crashes(entrenar, tiny):
    entrenar.json("quantize", tiny, "-o", "good.gguf", "--type", "q8_0")
    good, header = Path("good.gguf").read_bytes(), gguf.GGUFReader("good.gguf").data_offset
    for length in (0, 3, 20, header // 2, header, len(good) - 40):
        Path("bad.gguf").write_bytes(good[:length])
        for command in (["inspect", "bad.gguf"], ["generate", "bad.gguf", "red"]):
            assert entrenar.refusal(*command)["file"] == "bad.gguf"
    random = np.random.default_rng(0)
    for position in (*range(4, 760, 3), *random.integers(760, header, 200)):
        damaged = bytearray(good)
        damaged[position] ^= random.choice([1, 8, 0x80, 0xFF])
        Path("bad.gguf").write_bytes(damaged)
        with suppress(InputError):
            open_runnable("bad.gguf").example_tokenizer().stop_ids()
    assert (
        "only eval, generate and inspect"
        in entrenar.refusal("quantize", "good.gguf", "-o", "x")["message"]
    )
