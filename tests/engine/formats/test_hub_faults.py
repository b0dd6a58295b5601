"""A Hub that refuses, drops connections or is half cached, and its less usual repositories."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from engine.events import listening
from engine.formats.huggingface import ModelFiles
from tests.support import hub, models

pytestmark = pytest.mark.slow

SHARDS = [f"data/train-0000{i}-of-00002.jsonl" for i in (0, 1)]
EVAL = ("--data", "rows.jsonl", "--device", "cpu")


@pytest.fixture
def server(tmp_path, tiny, hub_server):
    shutil.copytree(tiny, tmp_path / "hub/org/model")
    (tmp_path / "hub/org/rows/data").mkdir(parents=True)
    (tmp_path / "hub/org/rows/requirements.txt").write_text("numpy\n")
    for path in ("rows.jsonl", *(f"hub/org/rows/{shard}" for shard in SHARDS)):
        models.write_rows(tmp_path / path, models.conversations(3))
    return hub_server


@pytest.mark.parametrize(
    ("requests", "fault", "cause"),
    [
        ("/api/", 429, "answered 429; that is its rate limit: wait"),
        ("/tree/", 503, "answered 503; try again later"),
        ("/api/", "drop", "keeps dropping"),
        ("/api/", "cut", "keeps dropping"),
        ("model.safetensors", 429, "model.safetensors is not cached, and the Hub answered 429"),
        ("model.safetensors", "drop", "keeps dropping"),
        ("model.safetensors", "cut", "keeps dropping"),
    ],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_explained(
    entrenar, server, requests, fault, cause
):
    server.fault = lambda request: fault if requests in request else None
    assert cause in entrenar.refusal("eval", "org/model", *EVAL)["message"]
    faults = iter([fault] * 2)
    server.fault = lambda request: next(faults, None) if requests in request else None
    assert entrenar.json("eval", "org/model", *EVAL)["loss"] > 0


@pytest.mark.parametrize("requests", ["/api/", "/resolve/"])
def test_a_token_without_permission_is_explained_and_not_retried(entrenar, server, requests):
    server.fault = lambda request: 403 if requests in request else None
    assert "403; give the token in HF_TOKEN" in entrenar.refusal("inspect", "org/model")["message"]
    assert sum(requests in request for request in server.requests) == 1


def test_a_data_sets_files_are_printed(entrenar, server, recipe):
    status, _, err = entrenar("validate", recipe(data={"train": {"hub": "org/rows"}}))
    assert (status, server.fetched) == (0, set(SHARDS))
    assert f"files  org/rows at {hub.COMMIT[:10]}, train: {', '.join(SHARDS)}\n" in err


def test_data_files_and_slices_choose_rows_on_the_hub(entrenar, server, recipe):
    def rows(**source):
        return entrenar.json("validate", recipe(data={"train": {"hub": "org/rows", **source}}))[
            "rows"
        ]

    assert (rows(data_files=SHARDS[1]), server.fetched) == (3, {SHARDS[1]})
    assert rows(data_files=["data/*"], split="train[1:]") == rows(split="train[-5:]") == 5
    job = recipe(data={"train": {"hub": "org/rows", "data_files": "x.json"}})
    assert "none of its files matches 'x.json'" in entrenar.refusal("validate", job)["message"]


def test_compressed_files_are_picked_and_read(entrenar, server, recipe):
    zstd = pytest.importorskip(
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    )
    for shard in SHARDS:
        path = Path("hub/org/rows", shard)
        path.rename(f"{path}.zst").write_bytes(zstd.compress(Path("rows.jsonl").read_bytes()))
    job = recipe(data={"train": {"hub": "org/rows"}})
    assert entrenar.json("validate", job)["rows"] == 6


def test_init_downloads_no_weights(entrenar, server):
    models.save_model(Path("hub/org/tied"), tie_word_embeddings=True)
    entrenar.json("init", "--model", "org/tied", "--data", "rows.jsonl")
    assert "model.safetensors" not in server.fetched


def test_a_partly_cached_model_offline(entrenar, server, monkeypatch):
    entrenar.json("inspect", "org/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    message = entrenar.refusal("eval", "org/model", *EVAL)["message"]
    assert message.startswith("model.safetensors is not cached, and HF_HUB_OFFLINE is set")
    next(Path("hf").glob("*/snapshots/*/chat_template.jinja")).unlink()
    assert "chat_template.jinja is not" in entrenar.refusal("inspect", "org/model")["message"]


def test_a_partly_cached_data_set_is_not_taken_for_whole(entrenar, server, recipe, monkeypatch):
    entrenar.json("validate", recipe(data={"train": {"hub": "org/rows", "limit": 2}}))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    job = recipe(data={"train": {"hub": "org/rows"}})
    assert f"{SHARDS[1]} is not cached" in entrenar.refusal("validate", job)["message"]
    # A cache that `datasets` filled has no listing.
    shutil.rmtree(Path("hf/datasets--org--rows").rename("hf/datasets--org--other") / "trees")
    job = recipe(data={"train": {"hub": "org/other"}})
    assert "only 1 of the 2 shards" in entrenar.refusal("validate", job)["message"]


def test_a_stale_index_beside_the_weights(entrenar, server, tiny):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    Path("hub/org/model/model.safetensors.index.json").write_text(json.dumps(index))
    ours, theirs = (entrenar.json("eval", x, *EVAL) for x in ("org/model", tiny))
    assert ours["loss"] == theirs["loss"]


@pytest.mark.parametrize("lora", [{}, False])
def test_a_run_on_the_hub(entrenar, server, recipe, lora):
    entrenar.json("train", recipe(model="org/model", lora=lora), "-o", "hub/org/run")
    ours, theirs = (entrenar.json("eval", x, *EVAL) for x in ("org/run", "hub/org/run"))
    assert ours["loss"] == theirs["loss"]
    assert not any(file.startswith("checkpoints") for file in server.fetched)


def test_one_progress_for_all_shards_and_none_once_cached(server, tmp_path, monkeypatch, capsys):
    def download():
        with listening((events := []).append):
            ModelFiles.open("org/shards").weights()
        return events

    folder = models.save_model(tmp_path / "hub/org/shards", shard="40KB")
    total = sum(x.stat().st_size for x in folder.glob("*.safetensors"))
    monkeypatch.setattr("engine.formats.hub.SILENT_BYTES", total)
    capsys.readouterr()
    events = download()
    assert ({x.total for x in events}, events[0].done, events[-1].done) == ({total}, 0, total)
    assert (download(), capsys.readouterr().err) == ([], "")


def test_what_the_listing_shows_to_be_wrong_is_refused_without_a_download(entrenar, server, recipe):
    config = Path(shutil.copytree("hub/org/model", "hub/org/deep"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 1000}))
    Path("hub/org/model/model.safetensors").rename("hub/org/model/pytorch_model.bin")
    assert "pickles" in entrenar.refusal("validate", recipe(model="org/model"))["message"]
    assert "json describes" in entrenar.refusal("train", recipe(model="org/deep"))["message"]
    assert "model.safetensors" not in server.fetched


@pytest.mark.parametrize("command", ["eval", "train"])
def test_a_wrong_tied_flag_is_corrected_once_the_weights_are_here(
    entrenar, server, recipe, tiny, command
):
    def loss(model):
        arguments = [model, *EVAL] if command == "eval" else [recipe(model=model), "--overwrite"]
        return entrenar.json(command, *arguments)["loss"]

    config = Path("hub/org/model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    assert loss("org/model") == loss(str(tiny))


def test_an_adapter_is_continued_on_the_commit_that_it_was_trained_on(entrenar, server, recipe):
    entrenar.json("train", recipe(model="org/model"), "-o", "first")
    server.main = "b" * 40
    summary = entrenar.json("train", recipe(model="org/model", lora={"init_from": "first"}))
    assert summary["revisions"] == {"org/model": hub.COMMIT}


def test_all_of_a_models_templates_are_downloaded(server, tmp_path):
    names = ["chat_template.json", "additional_chat_templates/tool_use.jinja"]
    (tmp_path / "hub/org/model/additional_chat_templates").mkdir()
    for name in names:
        (tmp_path / "hub/org/model" / name).write_text("{}")
    folder = ModelFiles.open("org/model").folder
    assert all((folder / name).exists() for name in names)


def test_a_token_given_as_a_name_is_neither_shown_nor_sent(entrenar, server, recipe):
    token = "hf_" + "Ab1" * 12
    for arguments in (
        ["eval", token, *EVAL],
        ["inspect", f"./{token}"],
        ["init", "--model", token, "--data", "rows.jsonl"],
        ["merge", token, "-o", "merged"],
        ["generate", "org/model", "--data", token, "-o", "out.jsonl"],
        ["train", recipe(), "--set", f"model={token}"],
        ["train", recipe(), "--set", f"data.train={{hub: {token}}}"],
        ["train", recipe(), "--set", f"model={{path: org/model, revision: {token}}}"],
    ):
        status, out, err = entrenar(*arguments, "--json")
        assert status == 2
        assert re.search(r"\*\*\*|an access token", out), out  # and not a refusal of the flags
        assert token not in out + err + "".join(server.requests), arguments
