"""`push`, to a stand-in for the Hub."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import ModelCard, constants
from peft import AutoPeftModelForCausalLM

import entrenar as api
from tests.support import models, tasks
from tests.support.runs import summary

pytestmark = pytest.mark.slow

TOKEN = "sesame-0123456789"  # in no form that could be recognized as one
IDS = torch.tensor([[5, 9, 200, 17]])
BASE_CARD = "---\nlicense: other\nlicense_name: mine\nlicense_link: LICENSE\n---\n"
FIXTURES = Path(__file__).parents[2] / "fixtures/format-1"


@pytest.fixture
def server(hub_server, tiny, tmp_path, monkeypatch):
    """It has a base model and rows. The token is in a file, as `hf auth login` leaves it."""
    shutil.copytree(tiny, tmp_path / "hub/org/base")
    (tmp_path / "hub/org/base/README.md").write_text(BASE_CARD)
    (tmp_path / "hub/org/rows").mkdir()
    models.write_rows(tmp_path / "hub/org/rows/train.jsonl", models.conversations(12))
    (tmp_path / "token").write_text(TOKEN)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    return hub_server


@pytest.fixture
def train(entrenar, recipe, server):
    def run(rows=None, status=0, **sections):
        sections = {"model": "org/base", "optimizer": {"lr": 0.01}, "data": {"val": 3}} | sections
        outcome = entrenar("train", recipe(rows, **sections), "-o", "run", "--overwrite")
        assert outcome.status == status, outcome.err
        return Path("run")

    return run


def received(repo="me/tuned"):
    folder = Path("hub", repo)
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def card(repo="me/tuned"):
    return ModelCard(received(repo)["README.md"].decode())


def assert_no_local_path(tmp_path):
    root = str(tmp_path.parent).encode()
    assert not [name for name, content in received().items() if root in content]


def test_a_runs_adapter_arrives_private_in_one_commit_and_loads(
    entrenar, train, server, tiny, tmp_path
):
    run = train(data={"train": {"hub": "org/rows"}, "val": 3})
    (run / "adapter/LICENSE_PLATES.jsonl").write_text("private")
    result = entrenar.json("push", run, "me/tuned")
    assert ([result["revision"]], server.private) == (server.commits, {"me/tuned": True})
    assert result["url"] == f"{constants.ENDPOINT}/me/tuned"
    assert received().keys() == {x.name for x in (run / "adapter").iterdir()} - {
        "LICENSE_PLATES.jsonl"
    }
    assert_no_local_path(tmp_path)

    expected = models.load(tiny, run / "adapter")(IDS).logits
    assert not torch.allclose(expected, models.load(tiny)(IDS).logits, atol=1e-2)
    assert torch.equal(AutoPeftModelForCausalLM.from_pretrained("me/tuned")(IDS).logits, expected)
    exec(card().text.split("```")[1].removeprefix("python"), names := {})
    assert torch.equal(names["model"](IDS).logits, expected)
    assert entrenar.json("inspect", "me/tuned")["kind"] == "adapter"

    data, (score,) = card().data, card().data.eval_results
    assert (data.base_model, data.base_model_relation, data.library_name) == (
        "org/base",
        "adapter",
        "peft",
    )
    assert (data.license, data.license_name, data.datasets) == ("other", "mine", ["org/rows"])
    assert data.license_link == "https://huggingface.co/org/base/blob/main/LICENSE"
    assert (score.metric_type, score.metric_value) == ("eval_loss", summary(run)["eval_loss"])


@pytest.mark.parametrize("path", ["run/model", "merged", "whole"])
def test_a_model_loads_in_transformers_and_names_its_base(entrenar, train, tmp_path, path):
    run = train(export=["merged"], lora=path != "whole")
    entrenar.json("merge", run, "-o", "merged", *["--dtype", "fp32"])
    entrenar.json("push", {"whole": run}.get(path, path), "me/tuned", "--license", "mit")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("me/tuned")
    assert torch.equal(loaded(IDS).logits, models.load(run / "model")(IDS).logits)
    assert transformers.AutoTokenizer.from_pretrained("me/tuned").chat_template
    data = card().data
    assert (data.base_model, data.base_model_relation) == ("org/base", "finetune")
    assert (data.library_name, data.license, data.license_name) == ("transformers", "mit", None)
    assert bool(data.eval_results) == (path != "merged")  # which is in no run
    assert_no_local_path(tmp_path)


def test_the_relations_of_a_merge_and_of_a_quantized_copy(entrenar, server):
    shutil.copytree("hub/org/base", "hub/org/other")
    entrenar.json("merge", "org/base", "org/other", "-o", "merged")
    entrenar.json("quantize", "org/base", "-o", "small", "--type", "nf4")
    expected = {"merged": (["org/base", "org/other"], "merge"), "small": ("org/base", "quantized")}
    for path, lineage in expected.items():
        data = ModelCard(api.push(path, "me/tuned", dry_run=True)["card"]).data
        assert ((data.base_model, data.base_model_relation), data.license) == (lineage, "other")
    assert not [x for x in server.requests if not x.startswith(("GET", "HEAD"))]


def test_gguf_files_have_only_their_own_scores_and_leave_a_models_card(entrenar, train):
    run = train(export=["q8_0", "f16"], gates={"q8_0.eval_loss": {"max": 99}})
    entrenar.json("push", run / "model-q8_0.gguf", "me/tuned", "--license", "mit")
    assert received().keys() == {"model-q8_0.gguf", "model-q8_0.Modelfile", "README.md"}
    assert (card().data.base_model, card().data.library_name) == ("org/base", "gguf")
    own = summary(run)["exports"]["q8_0"]["metrics"]["eval_loss"]
    assert card().data.eval_results[0].metric_value == own != summary(run)["eval_loss"]
    entrenar.json("push", run / "model-f16.gguf", "me/tuned")
    assert (card().data.license, card().text.count("--hf-file")) == ("mit", 2)
    entrenar.json("push", run, "me/tuned")
    entrenar.json("push", *run.glob("*.gguf"), "me/tuned")
    assert card().data.library_name == "peft"
    for name in ("model-q8_0.gguf", "model-f16.gguf"):
        assert received()[name] == (run / name).read_bytes()


@pytest.mark.parametrize("base", [None, "org/base"])
def test_a_local_base_is_named_by_its_id_or_not_at_all(entrenar, train, tiny, tmp_path, base):
    shutil.copytree(tiny, "my-base")
    settings = json.loads((file := Path("my-base/tokenizer_config.json")).read_text())
    file.write_text(json.dumps(settings | {"name_or_path": str(tmp_path)}))
    run = train(model="my-base")
    entrenar.json("quantize", run, "-o", "lora.gguf", "--adapter-only")
    Path("lora.Modelfile").write_text(
        f'FROM "{tmp_path}/base.gguf"\nADAPTER {tmp_path}/lora.gguf\n'
    )
    outcome = entrenar("push", run, "lora.gguf", "me/tuned", *["--base", base] * bool(base))
    assert (outcome.status, "--base gives its Hub id" in outcome.err) == (0, not base)
    assert_no_local_path(tmp_path)
    assert json.loads(received()["adapter_config.json"])["base_model_name_or_path"] == base
    assert (card().data.base_model, f"('{base or 'my-base'}')" in card().text) == (base, True)
    pairs = zip(
        *(gguf.GGUFReader(x).tensors for x in ("lora.gguf", "hub/me/tuned/lora.gguf")), strict=True
    )
    assert all(np.array_equal(a.data, b.data) for a, b in pairs)
    rows = ("--data", "rows.jsonl", "--device", "cpu")
    loss = entrenar.json("eval", "me/tuned", *rows, *["--base", "my-base"] * (not base))["loss"]
    assert loss == entrenar.json("eval", run, *rows)["loss"]


def test_an_adapter_that_peft_saved_keeps_its_card_without_its_path(
    entrenar, server, tiny_adapter, tmp_path
):
    entrenar.json("push", tiny_adapter, "tuned")  # to the token's own account
    assert "Model Card" in card().text
    assert_no_local_path(tmp_path)


@pytest.mark.parametrize(
    ("named", "published"), [("models/secret", None), ("org/base", "org/base")]
)
def test_a_relative_path_is_not_taken_for_an_id(entrenar, server, tiny_adapter, named, published):
    file = shutil.copytree(tiny_adapter, Path("adapter")) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": named}))
    entrenar.json("push", "adapter", "me/tuned")
    config = json.loads(received()["adapter_config.json"])
    assert config["base_model_name_or_path"] == card().data.base_model == published


def test_a_classifier_loads_by_its_card_and_merged_in_a_pipeline(entrenar, train, tmp_path):
    run = train(tasks.labelled(12, tasks.one_class), task="classify", export=["merged"])
    expected = api.load(run, device="cpu").predict("red cat")
    entrenar.json("push", run, "me/tuned")
    assert_no_local_path(tmp_path)
    assert api.load("me/tuned", device="cpu").predict("red cat") == expected
    exec(card().text.split("```")[1].removeprefix("python"), names := {})
    assert names["model"].config.id2label == {0: "ant", 1: "bee", 2: "cow"}

    outcome = entrenar("push", run / "model", "me/tuned")  # in place of the adapter
    assert "deletes the files of an earlier model" in outcome.err
    assert "adapter_config.json" not in received()
    shutil.rmtree("hf")  # where transformers would find the earlier commit's adapter
    exec(card().text.split("```")[1].removeprefix("python"), names)
    assert names["model"]("red cat")[0]["label"] == expected["label"]


def test_an_embedding_model_keeps_its_modules(entrenar, train):
    st = pytest.importorskip("sentence_transformers")  # which the GPU host lacks
    run = train(tasks.triplets(12), task="embed", lora=False)
    entrenar.json("push", run, "me/tuned")
    assert (card().data.library_name, card().data.pipeline_tag) == (
        "sentence-transformers",
        "sentence-similarity",
    )
    vector = st.SentenceTransformer("hub/me/tuned", device="cpu").encode("red cat")
    assert np.allclose(vector, api.load(run, device="cpu").embed("red cat"), atol=1e-5)


def test_a_run_of_the_first_release(entrenar, server):
    shutil.copytree(FIXTURES, "stored")
    runs = [
        x.parent
        for x in Path("stored").rglob("summary.json")
        if summary(x.parent)["status"] == "completed"
    ]
    assert len(runs) > 3
    for run in runs:
        assert "README.md" in entrenar.json("push", run, "me/tuned", "--dry-run")["files"]


@pytest.mark.parametrize("lora", [True, False])
def test_a_run_that_failed_a_gate_is_refused(entrenar, train, server, lora):
    run = train(gates={"eval_loss": {"max": 0.1}}, lora=lora, status=3)
    for path in (run, run / ("adapter" if lora else "candidate/model")):
        error = entrenar.refusal("push", path, "me/tuned", status=3)
        assert "failed 1 gate (eval_loss)" in error["message"]
    assert not server.private


def test_what_is_not_a_whole_result_is_refused(entrenar, train, server, stopped):
    run = train()
    stopped("job.yaml", "-o", "half", call=1)
    (checkpoint,) = (run / "checkpoints").iterdir()
    refusals = {
        (checkpoint,): "not the run's result",
        (checkpoint / "adapter",): "not the run's result",
        ("half",): "has not completed",
        ("rows.jsonl",): "not a GGUF file",
        ("hf",): "no run, adapter or model",
        ("absent",): "no such file",
        (run, "hub/org/base"): "only one adapter or model",
    }
    for paths, cause in refusals.items():
        assert cause in entrenar.refusal("push", *paths, "me/tuned")["message"], paths
    assert "owner/name" in entrenar.refusal("push", run, "https://hf.co/me/tuned")["message"]
    weights = run / "adapter/adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\1\1\1")
    assert "has changed since" in entrenar.refusal("push", run, "me/tuned")["message"]
    assert not server.private


def test_the_visibility_is_the_one_that_is_asked_for(entrenar, server):
    entrenar.json("push", "hub/org/base", "me/open", "--public")
    entrenar.json("push", "hub/org/base", "me/shut")
    assert server.private == {"me/open": False, "me/shut": True}
    assert (
        "is public; pass --public" in entrenar.refusal("push", "hub/org/base", "me/open")["message"]
    )
    assert (
        "is private" in entrenar.refusal("push", "hub/org/base", "me/shut", "--public")["message"]
    )
    assert len(server.commits) == 2


@pytest.mark.parametrize(
    "request_",
    ["/repos/create", "/validate-yaml", "/preupload/", "/objects/batch", "PUT", "/commit/"],
)
@pytest.mark.parametrize(
    ("fault", "status", "cause", "remedy"),
    [
        (401, 2, "answered 401", "set it to a write token"),
        (403, 2, "answered 403", "check the owner's name"),
        (429, 1, "answered 429", "wait a few minutes"),
        ("drop", 1, "connection to the Hub dropped", "push again"),
    ],
)
def test_a_failure_is_explained_and_the_push_can_be_repeated(
    entrenar, server, request_, fault, status, cause, remedy
):
    server.fault = lambda request: fault if request_ in request else None
    outcome = entrenar("push", "hub/org/base", "me/tuned", "--json")
    message = json.loads(outcome.out)["error"]["message"]
    assert (outcome.status, cause in message, remedy in message) == (status, True, True), message
    assert TOKEN not in outcome.out + outcome.err
    assert "signature" not in outcome.out + outcome.err
    assert not server.commits

    server.fault = lambda request: None
    first, second = (entrenar.json("push", "hub/org/base", "me/tuned")["revision"] for _ in "ab")
    assert [first] == [second] == server.commits
    assert received()["model.safetensors"] == Path("hub/org/base/model.safetensors").read_bytes()
    assert request_ != "/commit/" or sum(x.startswith("PUT") for x in server.requests) == 1


def test_a_card_that_the_hub_rejects_and_a_hub_that_is_not_asked(entrenar, server, monkeypatch):
    error = entrenar.refusal("push", "hub/org/base", "me/tuned", "--license", "made-up")
    assert "license must be one of the list" in error["message"]
    token = "hf_" + "a" * 34
    assert token not in "".join([*entrenar("push", "hub/org/base", token)[1:], *server.requests])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in entrenar.refusal("push", "hub/org/base", "me/tuned")["message"]
