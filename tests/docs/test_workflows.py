"""The project's GitHub workflow, and the manual's, whose shell steps are run here."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import yaml

from engine.host.cache import cache_folder
from tests.support import hub
from tests.support.checkout import ROOT
from tests.support.markdown import rendered, tables
from tests.support.runs import weights

pytestmark = pytest.mark.slow

BLOCKS = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/pipelines.md").read_text())
(EXAMPLE,) = (block for block in BLOCKS if "runs-on" in block)
TOKEN, REPO = "token-of-the-test", "me/tuned"


def test_they_pass_actionlint(tmp_path):
    if not (linter := shutil.which("actionlint", path=ROOT / ".peers/actionlint/bin")):
        pytest.skip("needs actionlint; see `make peers`")
    for workflow in (EXAMPLE, (ROOT / ".github/workflows/tests.yml").read_text()):
        subprocess.run([linter, "-"], input=workflow, text=True, check=True, cwd=tmp_path)
    assert all(map(yaml.safe_load, BLOCKS))


class Runner:
    """Runs the example's job in a fresh checkout of a folder. Its actions only keep the run."""

    def __init__(self, folder, server):
        self.folder, self.workspace = folder, folder / "workspace"
        self.summary = folder / "step-summary"
        self.contexts = {
            "github.workspace": str(self.workspace),
            "secrets.HF_TOKEN": TOKEN,
            "vars.MODEL_REPO": REPO,
        }
        outside = {k: x for k, x in os.environ.items() if not k.upper().startswith(("HF_", "HTTP"))}
        self.environment = outside | {
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "GITHUB_STEP_SUMMARY": str(self.summary),
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_DISABLE_XET": "1",
        }

    def __call__(self, workflow=EXAMPLE):
        """Returns the status of the step that failed, or 0. `log` then has the steps' output."""
        shutil.rmtree(self.workspace, ignore_errors=True)
        (self.workspace / ".cache/entrenar").mkdir(parents=True)
        (self.workspace / ".cache/entrenar/cpu").symlink_to(cache_folder("cpu"))
        shutil.copy(self.folder / "job.yaml", self.workspace / "recipe.yaml")
        shutil.copy(self.folder / "rows.jsonl", self.workspace)
        self.summary.write_text("")
        (job,), status, self.log = yaml.safe_load(workflow)["jobs"].values(), 0, ""
        for step in job["steps"]:
            if not status or step.get("if") == "always()":
                status = self._step(step, job["env"] | step.get("env", {})) or status
        return status

    def _step(self, step, variables):
        if step.get("uses", "").startswith("actions/cache/"):
            places = [self.folder / "saved", self.workspace / step["with"]["path"]]
            source, target = places if "/restore@" in step["uses"] else reversed(places)
            if source.exists():
                shutil.rmtree(target, ignore_errors=True)
                shutil.copytree(source, target)
        if "uses" in step or step["run"].startswith("pip install"):
            return 0
        expanded = {
            name: re.sub(r"\$\{\{ (\S+) }}", lambda x: self.contexts[x[1]], value)
            for name, value in variables.items()
        }
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = ["bash", "-e", "-c", step["run"]]
        done = subprocess.run(
            command, cwd=self.workspace, env=self.environment | expanded, **options
        )
        self.log += done.stdout
        return done.returncode


@pytest.fixture
def server(tmp_path):
    with hub.serving(tmp_path / "hub") as running:
        yield running


@pytest.fixture
def job(tmp_path, server):
    return Runner(tmp_path, server)


def test_it_pushes_only_what_is_new_and_passes_its_gates(job, recipe, server, tmp_path):
    def write(margin, lr=0.01):
        gates = {"eval_loss": {"better_than": "baseline", "by": margin}}
        recipe(data={"val": 3}, optimizer={"lr": lr}, gates=gates)

    def verdicts():
        return [table[1][-1] for table in tables(rendered(job.summary))]

    pushed, run = Path(tmp_path, "hub", REPO, "adapter_model.safetensors"), job.workspace / "run"
    write(margin=0.01)
    assert job() == 0, job.log
    assert (pushed.read_bytes(), server.private) == (first := weights(run), {REPO: True})
    assert verdicts() == ["better", "passed"]

    assert job() == 0, job.log
    assert ("is up to date" in job.log, len(server.commits)) == (True, 1)
    assert verdicts() == ["better", "passed"]

    write(margin=100, lr=0.02)
    assert job() == 3, job.log
    assert weights(run) != first == pushed.read_bytes()
    assert verdicts() == ["better", "failed"]

    recipe(lora={"rnk": 1})
    assert (job(), job.summary.read_text(), len(server.commits)) == (2, "", 1)


def test_a_job_that_ran_out_of_time_is_resumed_by_the_next(job, recipe, server):
    recipe(training={"epochs": 3})
    assert job(EXAMPLE.replace("5h30m", "0.001s")) == 75, job.log
    assert (rendered(job.summary).findtext("h2"), server.commits) == (
        "Out of time after 1 step",
        [],
    )
    assert job() == 0, job.log
    assert ("resum" in job.log.lower(), len(server.commits)) == (True, 1)
