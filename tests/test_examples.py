import runpy
import subprocess
import sys

import matplotlib.pyplot
import numpy as np
import pytest
from support import ROOT, Z

matplotlib.use("Agg")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_example_draws_or_prints(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(script), run_name="__main__")
    matplotlib.pyplot.close("all")
    if script.stem == "ensemble":  # 1,000 members give a spread to within 2.2%
        np.testing.assert_allclose(names["spread"], names["fit"].HC0_se, Z * 0.022)
    if script.stem == "flax_evaluation":
        for name, whole in names["at_once"].items():
            np.testing.assert_allclose(names["streamed"][name].replicates, whole.replicates, 1e-4)
    assert list(tmp_path.glob("*.png")) or capsys.readouterr().out


def test_demo():
    command = [sys.executable, "-m", "jaxboot", "demo"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "126 distinct values" in output
    assert "device" in output
