import runpy
import subprocess
import sys

import matplotlib.pyplot
import pytest
from support import ROOT

matplotlib.use("Agg")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_example_draws_or_prints(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    matplotlib.pyplot.close("all")
    assert list(tmp_path.glob("*.png")) or capsys.readouterr().out


def test_demo():
    command = [sys.executable, "-m", "jaxboot", "demo"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "126 distinct values" in output
    assert "device" in output
