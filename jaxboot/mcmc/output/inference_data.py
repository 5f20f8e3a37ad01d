"""Draws as ArviZ holds them: an xarray dataset for each of its groups.

A NumPyro model also gives its observed data and their pointwise log likelihood. That has a value
for every observation at every draw, so the draws are thinned to bound its memory.

This serves ``Chains.to_arviz``. A *site* is NumPyro's record of one ``sample`` statement, with its
distribution ``fn`` and its ``value``. ``model.sites_at(draw)`` runs the model at one draw of its
parameters, and returns its sites by name.
"""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.functions.bound import with_copied_constants
from jaxboot._core.functions.footprint import bounded_vmap
from jaxboot._core.printing import import_extra, warn
from jaxboot._core.tree import Layout
from jaxboot._core.types import AnyArray, PyTree
from jaxboot.mcmc.target.numpyro_model import Model, is_observation

_USUAL_VALUES = 2**24  # the log likelihood is thinned to about this many
_MOST_VALUES = 2**28  # it is left out if even the fewest draws would give more
_LEAST_DRAWS = 1000  # for the tail that az.loo fits


def to_arviz(samples: PyTree, log_density: AnyArray, model: Model | None) -> Any:
    """Return ArviZ's container for samples and log densities with leading axes (chain, draw)."""
    arviz = import_extra("arviz", "arviz")
    names = Layout.of(samples, 2).leaf_names("x")
    num_chains, num_draws = log_density.shape
    axes = {"chain": np.arange(num_chains), "draw": np.arange(num_draws)}
    groups = {
        "posterior": _dataset(dict(zip(names, jax.tree.leaves(samples), strict=True)), axes),
        "sample_stats": _dataset({"lp": log_density}, axes),
    }
    if model is not None:
        groups |= _observations(model, samples, axes)
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return import_extra("xarray", "arviz").DataTree.from_dict(groups)


def _dataset(arrays: dict[str, AnyArray], axes: dict[str, np.ndarray]) -> Any:
    """Return a dataset of arrays that share the leading ``axes``, and name their other axes.

    Each of ArviZ's groups is one of these. The other axes get its default names, such as
    ``x_dim_0``.
    """
    variables = {}
    for name, array in arrays.items():
        name = name.replace("/", ".")  # in a DataTree or a netCDF file it would be a path
        own = [f"{name}_dim_{i}" for i in range(np.ndim(array) - len(axes))]
        variables[name] = [*axes, *own], np.asarray(array)
    bare = import_extra("xarray", "arviz").Dataset(variables)
    return bare.assign_coords({axis: np.arange(size) for axis, size in bare.sizes.items()} | axes)


def _observations(model: Model, samples: PyTree, axes: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return the groups for the data, and its log likelihood at as many draws as memory allows."""
    first = jax.tree.map(lambda leaf: leaf[0, 0], samples)
    observed = jax.jit(partial(_at_observations, model, lambda site: site["value"]))(first)
    if not observed:
        return {}
    groups = {"observed_data": _dataset(observed, {})}
    pointwise = partial(_at_observations, model, lambda site: site["fn"].log_prob(site["value"]))
    size = Layout.of(jax.eval_shape(pointwise, first)).size
    if size * _LEAST_DRAWS > _MOST_VALUES:
        warn(
            f"The log likelihood of {size:,} observations is too large to hold, and is left out. "
            f"The limit is {_MOST_VALUES // _LEAST_DRAWS:,}.",
            UserWarning,
        )
        return groups
    # Thinning falls within the chains, unless there are more chains than draws are wanted.
    wanted = max(_USUAL_VALUES // size, _LEAST_DRAWS)
    chains = axes["chain"][:: ceil_div(len(axes["chain"]), wanted)]
    draws_a_chain = ceil_div(wanted, len(chains))
    draws = axes["draw"][:: ceil_div(len(axes["draw"]), draws_a_chain)]
    chosen = jax.tree.map(lambda x: x[chains[:, None], draws].reshape(-1, *x.shape[2:]), samples)
    # ``bounded_vmap`` maps over only as many draws at a time as memory allows.
    values = jax.jit(partial(bounded_vmap, pointwise))(chosen)
    values = {
        name: np.asarray(x).reshape(len(chains), len(draws), *x.shape[1:])
        for name, x in values.items()
    }
    return groups | {"log_likelihood": _dataset(values, {"chain": chains, "draw": draws})}


def _at_observations(model: Model, quantity: Any, draw: PyTree) -> dict[str, AnyArray]:
    """Return ``quantity(site)`` for each observed site of the model, at one posterior draw.

    The quantity is the observed value, or its log likelihood. The model is traced on copies of the
    NumPy arrays that it closes over, since it may have been traced before in another precision.
    """

    def compute() -> dict[str, AnyArray]:
        sites = model.sites_at(draw)
        return {name: quantity(site) for name, site in sites.items() if is_observation(site)}

    return with_copied_constants(compute)
