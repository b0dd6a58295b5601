"""Outputs that are an input under another spelling, where names ignore case."""

import os
import shutil
from pathlib import Path

import pytest

from engine.host.filesystem import is_within


@pytest.fixture
def ignoring_case(tmp_path, monkeypatch):
    """Gives a folder its name in capitals too. As on macOS, `resolve` keeps either spelling."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Path, "resolve", lambda path, strict=False: Path(os.path.abspath(path)))

    def add(name):
        if not Path(name.upper()).exists():
            Path(name.upper()).symlink_to(name)

    return add


@pytest.mark.parametrize(
    ("path", "holder", "expected"),
    [
        ("model", "MODEL", True),
        ("MODEL/absent/file", "model", True),
        ("absent/file", "absent", True),
        ("model-2", "MODEL", False),
        ("model", "absent", False),
        (".", "MODEL", False),
    ],
)
def test_is_within(ignoring_case, path, holder, expected):
    Path("model").mkdir()
    Path("model-2").mkdir()
    ignoring_case("model")
    assert is_within(Path(path), Path(holder)) is expected


def test_an_input_is_not_overwritten(entrenar, ignoring_case, tiny, tiny_adapter):
    shutil.copytree(tiny, "base")
    ignoring_case("base")
    error = entrenar.refusal("merge", tiny_adapter, "--base", "base", "-o", "BASE", "--overwrite")
    assert "would destroy the input" in error["message"]
