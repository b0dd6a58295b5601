"""A Hub that refuses, drops connections or is half cached, and its less usual repositories."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from engine.formats.huggingface import ModelFiles
from tests.support import hub, models

SHARDS = [f"data/train-0000{i}-of-00002.jsonl" for i in (0, 1)]
EVAL = ("--data", "rows.jsonl", "--device", "cpu")


@pytest.fixture
def server(tmp_path, tiny, monkeypatch):
    """The client of this process talks to it, and never waits between attempts."""
    shutil.copytree(tiny, tmp_path / "hub/org/model")
    (tmp_path / "hub/org/rows/data").mkdir(parents=True)
    (tmp_path / "hub/org/rows/requirements.txt").write_text("numpy\n")
    for path in ("rows.jsonl", *(f"hub/org/rows/{shard}" for shard in SHARDS)):
        models.write_rows(tmp_path / path, models.conversations(3))
    with hub.serving(tmp_path / "hub") as running:
        endpoint = f"http://127.0.0.1:{running.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        yield running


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


def test_one_bar_for_all_shards_and_none_once_they_are_cached(server, tmp_path, monkeypatch):
    class Tty(io.StringIO):
        def isatty(self):
            return True

    def drawn():
        monkeypatch.setattr(sys, "stderr", Tty())
        ModelFiles.open("org/shards").weights()
        return sys.stderr.getvalue()

    models.save_model(tmp_path / "hub/org/shards", shard="40KB")
    frames = [x for x in drawn().split("\r") if x.strip()]
    assert frames
    assert all(frame.startswith("org/shards: ") and "\n" not in frame for frame in frames)
    assert drawn() == ""
