"""The command on a simulated macOS, and its refusal of a simulated Windows."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import entrenar as library
from entrenar_cli.__main__ import NO_WINDOWS
from entrenar_cli.app import app
from tests.support import models
from tests.support.checkout import ROOT
from tests.support.runs import COMMAND, summary, untimed, weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulation runs on Linux")


@pytest.fixture
def on(tmp_path, new_cache):
    """Runs a command line on a simulated system, in `tmp_path`."""
    environment = {
        "PYTHONPATH": str(ROOT / "tests/support/other_system"),
        "SIMULATED_CALLS": str(tmp_path / "calls"),
        "ENTRENAR_CACHE": new_cache(),
    }

    def run(system, *command):
        variables = os.environ | environment | {"SIMULATED_SYSTEM": system}
        options = {"cwd": tmp_path, "capture_output": True, "text": True}
        return subprocess.run(list(map(str, command)), env=variables, **options)

    return run


@pytest.fixture
def macos(on):
    def run(*arguments):
        outcome = on("darwin", *COMMAND, *arguments, "--json")
        assert outcome.returncode == 0, outcome.stderr
        return json.loads(outcome.stdout)

    return run


@pytest.mark.slow
def test_macos_trains_exports_and_generates_as_linux_does(macos, entrenar, recipe):
    job = recipe(
        data={"val": "rows.jsonl"},
        lora={"rank_pattern": {".*q_proj": 4}},  # which starts the process for patterns
        export=["q8_0"],
    )
    macos("train", job, "-o", "macos")
    entrenar.json("train", job, "-o", "linux")
    assert (weights("macos"), untimed("macos")) == (weights("linux"), untimed("linux"))
    assert 2**25 < summary("macos")["peak_bytes"] < 2**35

    calls = Path("calls").read_text().splitlines()
    assert f"F_FULLFSYNC {Path('macos/model-q8_0.gguf').stat().st_ino}" in calls
    assert "VECLIB_MAXIMUM_THREADS 1" in calls

    asking = ("red cat", "--max-new-tokens", 6, "--device", "cpu")
    expected = entrenar.json("generate", "linux/model-q8_0.gguf", *asking)["text"]
    assert macos("generate", "macos/model-q8_0.gguf", *asking)["text"] == expected


@pytest.mark.slow
def test_macos_starts_ranks(macos, recipe):
    job = recipe(models.conversations(4), training={"epochs": 1, "batch_size": 2})
    assert macos("train", job, "--ranks", 2)["steps"] == 2


@pytest.mark.slow
def test_doctor_describes_a_mac(macos):
    versions = macos("doctor", "--device", "reference")["versions"]
    assert versions["processor"].startswith(f"{os.uname().machine}, {os.cpu_count()} core")


@pytest.mark.slow
def test_every_command_sends_windows_to_wsl(on):
    for name in ("--help", *(x.name or x.callback.__name__ for x in app.registered_commands)):
        outcome = on("win32", *COMMAND, name)
        assert (outcome.returncode, outcome.stderr) == (2, f"error: {NO_WINDOWS}\n")


def test_the_installed_script_says_so_in_json_too(on):
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    module, function = scripts["entrenar"].split(":")
    script = f"from {module} import {function}; {function}()"
    outcome = on("win32", sys.executable, "-c", script, "train", "--json")
    assert "WSL" in json.loads(outcome.stdout)["error"]["message"]


def test_the_libraries_send_windows_to_wsl(on):
    functions = [name for name in library.__all__ if name.islower()]
    script = f"""
import entrenar
for statement in ["import engine", *(f"from entrenar import {{x}}" for x in {functions})]:
    try:
        exec(statement)
    except ImportError as error:
        print(error)
"""
    outcome = on("win32", sys.executable, "-c", script)
    assert outcome.stdout.splitlines() == [NO_WINDOWS] * (1 + len(functions)), outcome.stderr
