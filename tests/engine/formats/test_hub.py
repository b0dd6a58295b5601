"""Models and data sets from a stand-in for the Hub. Its client reads the environment on import."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest
import yaml
from pyarrow import parquet
from safetensors.numpy import load_file, save_file

from tests.support import hub, models

pytestmark = pytest.mark.slow

CARD = """\
---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: other
  data_files: other.csv
---
"""


@pytest.fixture
def server(tmp_path, tiny):
    folder = tmp_path / "hub/org/rows"
    (folder / "main").mkdir(parents=True)
    (folder / "README.md").write_text(CARD)
    for name, count in (("train-0", 5), ("train-1", 7), ("test-0", 2)):
        table = pyarrow.Table.from_pylist(models.conversations(count, seed=count))
        parquet.write_table(table, folder / f"main/{name}.parquet")
    (folder / "other.csv").write_text("prompt,completion\nred,cat\n")
    shutil.copytree(tiny, tmp_path / "hub/org/gated")
    with hub.serving(tmp_path / "hub") as running:
        yield running


@pytest.fixture
def online(server, tmp_path):
    def command(*arguments, **variables):
        outside = {k: x for k, x in os.environ.items() if not k.upper().startswith(("HF_", "HTTP"))}
        ours = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
        }
        words = [sys.executable, "-m", "entrenar_cli", *map(str, arguments), "--json"]
        result = subprocess.run(
            words, env=outside | ours | variables, cwd=tmp_path, capture_output=True
        )
        assert b"Traceback" not in result.stderr, result.stderr.decode()
        return json.loads(result.stdout)

    return command


def test_a_machines_ranks_download_each_file_once(online, server, recipe, tmp_path, new_cache):
    job = recipe(model="org/gated", data={"train": {"hub": "org/rows", "subset": "other"}})
    variables = {"HF_TOKEN": "secret", "ENTRENAR_CACHE": new_cache()}
    weights = load_file(file := tmp_path / "hub/org/gated/model.safetensors")
    weights["model.embed_tokens.weight"][1] = 0  # an untrained token, which only they can show
    save_file(weights, file)
    assert online("train", job, "--ranks", 2, **variables)["ranks"] == 2
    config = json.loads((tmp_path / "runs/job/adapter/adapter_config.json").read_text())
    assert config["trainable_token_indices"]["model.embed_tokens"] == [1]
    assert {server.downloads[x] for x in ("model.safetensors", "config.json", "other.csv")} == {1}


def test_a_subset_and_its_splits_are_read_pinned_and_kept_for_offline(
    online, recipe, tmp_path, new_cache
):
    source = {"hub": "org/rows", "subset": "main"}
    job = recipe(data={"train": source, "val": source | {"split": "test"}})
    # In a cache of its own, as rows that are already tokenized would not be downloaded.
    summary = online("train", job, ENTRENAR_CACHE=new_cache())
    assert (summary["steps"], summary["revisions"]) == (2, {"org/rows": hub.COMMIT})
    pinned = yaml.safe_load(Path(tmp_path, "runs/job/recipe.yaml").read_text())["data"]["train"]
    assert pinned == source | {"split": "train", "revision": hub.COMMIT}
    for name in ("job.yaml", "runs/job/recipe.yaml"):
        found = online("validate", name, HF_HUB_OFFLINE="1", ENTRENAR_CACHE=new_cache())
        assert (found["rows"], found["val_rows"]) == (12, 2)


def test_a_resumed_run_keeps_its_commits_when_the_branches_move(online, recipe, server):
    job = recipe(model="org/gated", data={"train": {"hub": "org/rows", "subset": "main"}})
    first = online("train", job, "--set", "training.max_time=0.001s", HF_TOKEN="secret")
    server.main = "b" * 40
    resumed, fresh = (
        online("train", job, "--resume", *x, HF_TOKEN="secret") for x in ([], ["-o", "new"])
    )
    assert (first["status"], resumed["status"]) == ("out_of_time", "completed")
    assert resumed["revisions"] == {"org/gated": hub.COMMIT, "org/rows": hub.COMMIT}
    assert set(fresh["revisions"].values()) == {server.main}


def test_a_limit_spares_the_later_files(online, recipe, server, new_cache):
    job = recipe(
        data={
            "train": [
                {"hub": "org/rows", "subset": "main", "limit": 3},
                {"hub": "org/rows", "subset": "other"},
            ]
        }
    )
    assert online("validate", job, ENTRENAR_CACHE=new_cache())["rows"] == 4
    assert server.fetched == {"README.md", "main/train-0.parquet", "other.csv"}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"hub": "org/rows"}, "set subset to one of: main, other"),
        ({"hub": "org/rows", "subset": "main", "split": "dev"}, "expected one of: train, test"),
        ({"hub": "org/rows", "revision": "v2"}, "no such revision"),
        ({"hub": "org/absent"}, "HF_TOKEN"),
    ],
)
def test_a_wrong_data_set(online, recipe, source, cause):
    assert cause in online("validate", recipe(data={"train": source}))["error"]["message"]


def test_gated_missing_and_offline_models(online, recipe):
    job = recipe(model="org/gated")
    assert "HF_HUB_OFFLINE" in online("validate", job, HF_HUB_OFFLINE="1")["error"]["message"]
    assert "is gated: accept its terms" in online("validate", job)["error"]["message"]
    assert online("validate", job, HF_TOKEN="secret")["rows"] == 10
    assert "HF_TOKEN" in online("validate", job, "--set", "model=org/absent")["error"]["message"]
