"""The manual's Python runs."""

import re
from pathlib import Path


def test_the_engines_examples(capsys):
    text = Path(__file__).parents[2].joinpath("docs/engine.md").read_text()
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", text)), {})
    gradient, trade_off = capsys.readouterr().out.splitlines()
    assert gradient.startswith("[1.         1.8553")  # twice silu's slope
    assert trade_off.startswith("TradeOff(bytes_kept=")
