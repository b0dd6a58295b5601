"""The runner of stages, and the rule that tests which all skip have not passed."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.gpu import kit, runner

RUN = kit.CHECKOUT / "tests/gpu/run"


def python(code):
    return f"{sys.executable} -c '{code}'"


@pytest.fixture
def run(tmp_path):
    """Runs stages, and gives whether all passed, and the summary."""

    def run(limit=60, **commands):
        passed = runner.run_stages(commands, tmp_path, runner.environment_of(tmp_path), limit)
        return passed, json.loads((tmp_path / "summary.json").read_text())

    return run


def statuses(summary):
    return {name: entry["status"] for name, entry in summary.items()}


def test_it_goes_on_after_a_failure(run, tmp_path):
    passed, summary = run(first="echo wrong >&2; exit 3", second=f"cat {tmp_path}/summary.json")
    assert (passed, statuses(summary)) == (False, {"first": "failed", "second": "passed"})
    assert (tmp_path / "first.log").read_text().endswith("\nwrong\n")
    _, meanwhile = (tmp_path / "second.log").read_text().split("\n", 1)
    assert statuses(json.loads(meanwhile)) == {"first": "failed", "second": "begun"}


def test_a_later_call_keeps_the_summary_and_has_its_own_verdict(run):
    run(first="false")
    passed, summary = run(second="true")
    assert (passed, statuses(summary)) == (True, {"first": "failed", "second": "passed"})


@pytest.mark.slow
def test_a_stage_is_cut_off_with_its_children_and_keeps_its_log_and_figures(run, tmp_path):
    stubborn = f"(trap '' ABRT TERM; exec sleep 100) & echo $! > {tmp_path}/child"
    slow = python(
        'import time; from tests.gpu.figures import record; record("rate", 7); '
        'print("so", "far"); time.sleep(100)'
    )
    passed, summary = run(limit=2, slow=f"{stubborn}; {slow}", later="true")
    assert (passed, statuses(summary)) == (False, {"slow": "cut off", "later": "passed"})
    assert summary["slow"]["figures"] == {"rate": 7}
    assert 2 <= summary["slow"]["seconds"] < 20
    log = (tmp_path / "slow.log").read_text()
    assert "so far" in log
    assert 'File "<string>", line 1' in log
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_long_log_keeps_both_ends(run, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "LARGEST_LOG", 1000)
    run(long="seq 10000")
    log = (tmp_path / "long.log").read_text()
    assert len(log) <= 1000
    assert log.startswith("$ seq 10000\n1\n2\n")
    assert log.endswith("9999\n10000\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["train", "trian"], "no stage trian"), (["--rehearse", "8b"], "cannot be rehearsed")],
)
def test_a_stage_that_cannot_run_is_refused_before_any_does(tmp_path, arguments, message):
    command = [sys.executable, "-S", RUN, *arguments]  # with only the standard library
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert message in result.stderr


@pytest.mark.parametrize(("body", "status"), [("pass", 0), ("pytest.skip()", 1)])
def test_tests_that_all_skip_have_failed(tmp_path, body, status):
    (tmp_path / "test_one.py").write_text(f"import pytest\ndef test_one(): {body}")
    command = [sys.executable, "-m", "pytest", "-p", "tests.gpu.reporting"]
    settings = {"PYTHONPATH": str(kit.CHECKOUT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert subprocess.run(command, cwd=tmp_path, env=os.environ | settings).returncode == status
