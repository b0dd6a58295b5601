"""The manual's Python runs, and prints what the manual says."""

import re

import pytest

import engine
from engine.runtime.devices import planning_device
from tests.support.checkout import ROOT

TEXT = ROOT.joinpath("docs/library.md").read_text()


@pytest.mark.slow
def test_the_librarys_examples(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", TEXT)), {})
    right, gradient, trade_off, report = capsys.readouterr().out.split("\n", 3)
    assert float(right.partition("%")[0]) > 95  # a blank picture would score 86
    assert engine.load("cleaner.safetensors")["up.weight"].shape == (1, 16, 3, 3)
    assert gradient == "float32[2] [0. 1.]"
    assert trade_off.startswith("TradeOff(bytes_kept=")
    assert f"```\n{report}```" in TEXT


def test_every_public_name_is_in_the_manual():
    names = {*engine.__all__, *engine.ops.__all__} - {"Tensor"}
    assert [x for x in names if not re.search(rf"`(with )?(engine\.)?{x}\b", TEXT)] == []


def test_every_kernel_that_can_be_disabled_keeps_its_name_in_the_manual():
    page = ROOT.joinpath("docs/self-check.md").read_text()
    assert [x for x in planning_device("cuda").tuned() if f"`{x}`" not in page] == []
