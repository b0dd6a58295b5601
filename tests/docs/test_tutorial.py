"""The tutorial's commands run in a shell, and print what the page shows."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.support import peers
from tests.support.checkout import ROOT


def without_figures(text):
    """The lines of `text`, with what depends on the machine masked."""
    varying = r"(?<=cpu )\(\w+\)|\d[\d.,]*( [MG]iB)?"
    return [re.sub(varying, "#", " ".join(line.split())) for line in text.splitlines()]


@pytest.mark.slow
def test_the_tutorial_ends_with_its_answer_in_llama_cpp(tmp_path):
    llama_cpp = Path(peers.need("llama-completion")).parent
    folders = [sysconfig.get_path("scripts"), str(llama_cpp), os.environ["PATH"]]
    # llama.cpp's threads spin while they wait, which is slow beside another test.
    environment = os.environ | {"PATH": os.pathsep.join(folders), "LLAMA_ARG_THREADS": "1"}

    page = (ROOT / "docs/tutorial.md").read_text()
    name, recipe = re.search(r"(?s)Save this as `(.*?)`:\s+```yaml\n(.*?)```", page).groups()
    (tmp_path / name).write_text(recipe)
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    steps = re.findall(r"(?s)```sh\n(.*?)```\s+```text\n(.*?)```", page)
    assert len(steps) == page.count("```sh")

    for command, shown in steps:
        result = subprocess.run(
            ["sh", "-ec", command],
            cwd=tmp_path,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, command + result.stdout
        printed = ["...", *without_figures(result.stdout)]
        assert [x for x in without_figures(shown) if x not in printed] == [], result.stdout

    assert command.startswith("llama-completion")
    assert result.stdout.strip() == shown.strip()
