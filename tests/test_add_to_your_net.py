import re
import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples" / "add_to_your_net.py"


def test_the_example_learns_to_count(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--steps", "80"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    before, after = map(float, re.findall(r"off by ([\d.]+)", capsys.readouterr().out))
    assert after < before / 3
