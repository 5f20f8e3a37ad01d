import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboot as jb


@pytest.fixture(autouse=True)
def _names_for_docstring_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jb=jb)
