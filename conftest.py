import gc
import os
from collections import defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboot as jb


def pytest_configure(config):
    """Workers, their subprocesses and later runs share one folder of compiled programs."""
    folder = str(config.rootpath / ".pytest_cache" / "programs")
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", folder)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_finish():
    """Tracing makes many small objects, and a tenth of the time would go to collecting them."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


@pytest.fixture(autouse=True)
def _names_for_docstring_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jb=jb)


@pytest.fixture(autouse=True, scope="module")
def _room_for_more_programs():
    """JAX keeps every program that the tests compile, and Linux allows 65,530 memory maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the slow doctests, and the inner cases of each slow test, which CI runs apart."""
    slow_cases = defaultdict(list)
    for item in items:
        # A doctest cannot carry a mark, and these compile many samplers or simulations.
        is_a_long_page = item.path.parent.name == "docs" and item.path.name != "coming-from.md"
        if is_a_long_page or item.path.name in ("chains.py", "nuts.py", "environments.py"):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("slow") and item.path.name != "test_examples.py":
            slow_cases[item.nodeid.partition("[")[0]].append(item)
    for cases in slow_cases.values():
        for item in cases[1:-1]:
            item.add_marker(pytest.mark.exhaustive)
