"""Imports point one way, and calls go where the architecture page says."""

import ast
import graphlib
import re
import sys

import numpy as np
import pytest
from support import ROOT

import jaxboot as jb

MAY_IMPORT = {
    "_core": set(),
    "random": set(),
    "stats": set(),
    "weights": {"random"},
    "mcmc": {"random"},
    "_resampling": {"random", "stats", "weights"},
    "scipy": {"random", "stats", "_resampling"},
    "bandits": {"random", "stats", "_resampling"},
    "plot": {"_resampling", "bandits", "mcmc"},
}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "jaxboot").rglob("*.py")
}


def imports(module):
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            if node.module in FILES:
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in FILES else node.module for name in names)


def package(module):
    return module.partition(".")[2].partition(".")[0]


def test_every_package_has_its_place():
    assert set(map(package, FILES)) == {*MAY_IMPORT, "", "__main__", "_cli"}


@pytest.mark.parametrize("name", MAY_IMPORT)
def test_a_package_reaches_only_the_front_doors_of_those_below_it(name):
    found = {other for module in FILES if package(module) == name for other in imports(module)}
    outside = {other for other in found if package(other) not in (name, "_core")}
    assert outside <= {f"jaxboot.{other}" for other in MAY_IMPORT[name]}


def test_no_import_goes_in_a_circle():
    order = graphlib.TopologicalSorter({module: set(imports(module)) for module in FILES})
    assert set(order.static_order()) == set(FILES)


def _decide_and_learn():
    policy = jb.bandits.Thompson(3)
    state = policy.init()
    policy.update(state, policy.choose(0, state, 10).arm, np.ones(10))


def _standard_normal(x):
    return -(x**2).sum() / 2


FOLLOWED_CALLS = {
    "A bootstrap": lambda: jb.bootstrap(0, np.arange(100.0)).interval(),
    "A Metropolis run": lambda: jb.metropolis(0, _standard_normal, np.zeros(2)),
    "A decision and its feedback": _decide_and_learn,
}


@pytest.mark.parametrize("heading", FOLLOWED_CALLS)
def test_a_warm_call_enters_the_files_in_the_order_that_the_architecture_page_gives(heading):
    page = (ROOT / "docs/architecture.md").read_text()
    section = page.split(f"## {heading}\n")[1].split("\n## ")[0]
    folder = ROOT / re.search("The files are in `(.*?)`", section)[1]
    listed = [str(folder / name) for name in re.findall(r"^\| `(.*?)`", section, re.MULTILINE)]
    entered = {}
    FOLLOWED_CALLS[heading]()
    sys.setprofile(lambda frame, *_: entered.setdefault(frame.f_code.co_filename))
    try:
        FOLLOWED_CALLS[heading]()
    finally:
        sys.setprofile(None)
    assert len(listed) > 3
    assert [name for name in entered if name in listed] == listed
