"""Imports point one way."""

import ast
import graphlib

import pytest
from support import ROOT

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
