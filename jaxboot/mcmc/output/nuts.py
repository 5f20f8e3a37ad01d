"""A second opinion from NumPyro's No-U-Turn Sampler (Hoffman and Gelman, 2014).

NUTS samples the same density, in the same unbounded coordinates. The two samplers' means, standard
deviations and quantiles are then compared, in units of their joint Monte Carlo error.

A ``Density`` is the target of a run, and its ``of_row`` gives the log density at one flat vector of
coordinates. Its ``Space`` maps those to the parameters, holds their bounds ``low`` and ``high``,
and marks the ``discrete`` ones. A *plain* space has neither. A ``Model`` is the density of a
NumPyro model.
"""

import importlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.settings import entry_point
from jaxboot._core.inputs.options import whole_number
from jaxboot._core.printing import Summary, import_extra, require_one
from jaxboot._core.tree import Layout, flatten
from jaxboot._core.types import FLOAT64, PyTree
from jaxboot.mcmc.output.chains import Chains
from jaxboot.mcmc.output.diagnostics import ess, mcse, r_hat
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.numpyro_model import HANDLERS, Model
from jaxboot.mcmc.target.space import Space
from jaxboot.random import Key, as_key

_NUM_CHAINS = 4
_MAX_CASES = 1024  # joint values of the discrete parameters, which are summed over one by one
_FALSE_ALARM_RATE = 1e-3  # of the whole check, shared among its comparisons as by Bonferroni
# NUTS has mixed if every parameter is within these limits.
_MOST_R_HAT = 1.02
_LEAST_ESS = 200
# For each column of the comparison, what ``mcse`` calls that quantity.
_QUANTITIES: dict[str, str | float] = {
    "mean": "mean",
    "sd": "sd",
    "q5": 0.05,
    "q50": 0.5,
    "q95": 0.95,
}


@dataclass(frozen=True, repr=False)
class NutsCheck:
    """The outcome of ``check_against_nuts``. It is true if the check passed."""

    passed: bool
    summary: Summary
    """For each parameter, each difference from NUTS, and its size in Monte Carlo errors."""
    nuts_samples: PyTree

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return repr(self.summary)


@entry_point
def check_against_nuts(
    key: Key,
    chains: Chains,
    samples: PyTree = None,
    *,
    num_samples: int = 2500,
    num_warmup: int = 1000,
) -> NutsCheck:
    """Run NUTS in float64 on the density or model of ``chains``, and compare the two.

    The check fails if a mean, sd, or 5%, 50% or 95% quantile differs by more than Monte Carlo
    error explains, or if NUTS itself did not mix. The density must be differentiable. NUTS starts
    where four of the chains ended, so it may miss a mode that they missed. Discrete parameters are
    summed out, and the others compared.

    Args:
        samples: Draws of your own sampler, shaped as ``chains.samples``, to check instead.
        num_samples: Draws from each of four NUTS chains.

    Returns:
        A ``NutsCheck``, which is true if the check passed, and prints the comparison.

    >>> chains = jb.metropolis(0, lambda x: -jnp.cosh(x), 0.0)
    >>> jb.mcmc.check_against_nuts(1, chains).passed
    True
    """
    require_one("check_against_nuts", chains._is_single_and_concrete)
    if samples is not None and Layout.of(samples, 2) != Layout.of(chains.samples, 2):
        raise ValueError("samples must be shaped as chains.samples, with axes (chain, draw).")
    lengths = whole_number("num_warmup", num_warmup), whole_number("num_samples", num_samples, 4)
    _check_possible(chains._density)
    # ``_as_sampled`` refuses a density that has changed since the chains were drawn.
    with chains._as_sampled("check_against_nuts"), jax.enable_x64(True):
        nuts_samples, divergences = _run_nuts(as_key(key), chains, *lengths)
    ours = jax.tree.map(np.asarray, chains.samples if samples is None else samples)
    ours = _continuous(chains._density, ours)
    names = Layout.of(ours, 2).names("x")
    draws = flatten(ours, FLOAT64, 2)
    theirs = flatten(nuts_samples, FLOAT64, 2)

    # A deterministic site that is constant, up to rounding, has nothing to compare.
    varies = np.ptp(theirs, axis=(0, 1)) > 1e-12 * np.abs(theirs).max((0, 1))
    columns = {}
    for name, quantity in _QUANTITIES.items():
        difference = _estimate(draws, quantity) - _estimate(theirs, quantity)
        error = np.hypot(mcse(draws, quantity), mcse(theirs, quantity))
        columns[name] = difference
        with np.errstate(divide="ignore", invalid="ignore"):
            columns[f"{name}_z"] = np.where(varies & (difference != 0), difference / error, 0)
    worst = np.max([np.abs(columns[f"{name}_z"]) for name in _QUANTITIES], axis=0)
    # The errors are themselves estimates, hence the extra half.
    limit = 0.5 - NormalDist().inv_cdf(_FALSE_ALARM_RATE / (2 * len(_QUANTITIES) * len(names)))
    mixed = (
        varies.any() and ((r_hat(theirs) < _MOST_R_HAT) & (ess(theirs) > _LEAST_ESS))[varies].all()
    )
    passed = bool(mixed and (worst < limit).all())
    if passed:
        verdict = f"Passed: every difference is within {limit:.1f} Monte Carlo errors."
    elif len(chains.modes) > 1:
        verdict = "No verdict: the target has separate modes, which NUTS cannot weigh."
    elif mixed:
        index = np.argmax(worst)
        verdict = f"Failed: {names[index]} differs by {worst[index]:.1f} Monte Carlo errors."
    else:
        verdict = "No verdict: NUTS did not mix. Raise num_samples and num_warmup."
    title = "Differences from NUTS, and each in Monte Carlo errors (z)"
    notes = [f"NUTS divergences: {divergences:,}."]
    if chains._density.space.discrete.any():
        notes.append("Discrete parameters are summed out.")
    notes.append(verdict)
    return NutsCheck(passed, Summary(title, names, columns, notes), nuts_samples)


def _estimate(draws: np.ndarray, quantity: str | float) -> np.ndarray:
    """Return the "mean", the "sd" or a quantile of draws with axes (chain, draw, parameter)."""
    if isinstance(quantity, str):
        return draws.mean((0, 1)) if quantity == "mean" else draws.std((0, 1))
    return np.quantile(draws, quantity, axis=(0, 1))


def _check_possible(density: Density) -> None:
    """Refuse a density that has no gradient, or whose discrete parameters cannot be summed out.

    A density that is on the host runs wholly in plain Python, and one that is noisy may do so in
    part.
    """
    space = density.space
    reason = None
    if density.on_host or density.noisy:
        reason = "the density runs on the host, so it has no gradient"
    elif space.discrete.all():
        reason = "every parameter is discrete"
    elif _num_cases(space) == math.inf:
        reason = "a discrete parameter has no fixed bounds, so it cannot be summed out"
    elif _num_cases(space) > _MAX_CASES and not isinstance(density, Model):
        reason = f"the discrete parameters have over {_MAX_CASES:,} joint values to sum over"
    elif _num_cases(space) > _MAX_CASES and isinstance(density, Model) and density.periodic_sites:
        reason = (
            "NumPyro must sum out so many discrete values, and knows nothing of periodic=. "
            "Check a run without that option"
        )
    if reason:
        raise ValueError(f"NUTS cannot check this run: {reason}.")


def _num_cases(space: Space) -> float:
    """Count the joint values of the discrete parameters, which is infinite if one is unbounded.

    NUTS needs them summed out, and the count decides whether they can be listed one by one.
    """
    if space.is_plain:
        return 1
    counts = np.asarray(space.high - space.low + 1, float)[space.discrete]
    return math.inf if np.isinf(counts).any() else math.prod(map(int, counts))


def _continuous(density: Density, samples: PyTree) -> PyTree:
    """Drop the discrete parameters from the samples, and any sites that may depend on them.

    NUTS draws only the others, so only those can be compared. A space's ``kinds`` has an "f" for
    each array of real numbers.
    """
    if not density.space.discrete.any():
        return samples
    is_real = density.layout.structure.unflatten(kind == "f" for kind in density.space.kinds)
    if isinstance(density, Model):
        return {name: samples[name] for name in is_real if is_real[name]}
    return jax.tree.map(lambda keep, leaf: leaf if keep else None, is_real, samples)


def _summed_density(density: Density) -> Callable[[Array], Array]:
    """Return the log density of the continuous coordinates, with the discrete ones summed out.

    NUTS samples this, since it needs a gradient in every coordinate.
    """
    space = density.space
    real = np.flatnonzero(~space.discrete)
    if not space.discrete.any():
        return density.of_row
    if isinstance(density, Model) and _num_cases(space) > _MAX_CASES:
        return _summed_by_numpyro(density)
    ends = zip(space.low[space.discrete], space.high[space.discrete], strict=True)
    cases = np.zeros((int(_num_cases(space)), space.layout.size))
    cases[:, space.discrete] = list(itertools.product(*(np.arange(a, b + 1) for a, b in ends)))
    # Each row holds one joint value of the discrete parameters, as coordinates.
    cases = np.where(space.discrete, space.coordinates(cases), 0)
    # A sum over values needs no Jacobian for them, so their terms of it are taken out again.
    cell_terms = np.where(space.discrete, space.log_slopes(cases), 0).sum(1)

    def summed(reals: Array) -> Array:
        rows = jnp.asarray(cases).at[:, real].set(reals)
        return jax.nn.logsumexp(jax.vmap(density.of_row)(rows) - cell_terms)

    return summed


def _summed_by_numpyro(model: Model) -> Callable[[Array], Array]:
    """Return the log density of a model's continuous coordinates, by NumPyro's enumeration.

    That sums within plates, where the joint values are far too many to list.
    """
    from numpyro.infer.util import initialize_model

    import_extra("funsor", "funsor")
    marked = importlib.import_module("numpyro.contrib.funsor").config_enumerate(model.function)
    try:
        # NumPyro's handlers are shared by all threads, so this takes a lock.
        with HANDLERS:
            potential = initialize_model(jax.random.key(0), marked).potential_fn
    except Exception as error:
        raise ValueError(
            f"NUTS cannot check this run: NumPyro cannot sum out "
            f"{', '.join(model.discrete_sites)}. It says: {error}"
        ) from error
    layout = Layout.of(_continuous(model, model.layout.unflatten(np.zeros(model.layout.size))))
    return lambda reals: -potential(layout.unflatten(reals))


def _run_nuts(key: Array, chains: Chains, num_warmup: int, num_samples: int) -> tuple[PyTree, int]:
    """Return the continuous parameters that NUTS draws, as (chain, draw), and its divergences."""
    from numpyro.infer import MCMC, NUTS

    density = chains._density.inspected(FLOAT64)[0]
    log_density = _summed_density(density)
    real = np.flatnonzero(~density.space.discrete)
    ends = np.asarray(chains._run.state.position, FLOAT64).T
    starts = ends[np.linspace(0, len(ends) - 1, _NUM_CHAINS).astype(int)]
    # Whitening is a linear change of variable: it alters no answer, and spares NUTS long trees.
    mixture = jax.tree.map(np.asarray, chains._run.moves.mixture)
    whole_factor = mixture.components.factor[mixture.weight.argmax()].astype(FLOAT64)
    # This is a triangular square root of the covariance of the continuous coordinates alone.
    factor = np.linalg.qr(whole_factor[real].T).R.T
    centre = ends.mean(0)[real]

    def position(white: Any) -> Any:
        return centre + jnp.matmul(white, factor.T)

    nuts = MCMC(
        NUTS(potential_fn=lambda white: -log_density(position(white)), target_accept_prob=0.9),
        num_warmup=num_warmup,
        num_samples=num_samples,
        num_chains=_NUM_CHAINS,
        chain_method="vectorized",
        progress_bar=False,
    )
    nuts.run(key, init_params=np.linalg.solve(factor, (starts[:, real] - centre).T).T)
    # The discrete coordinates only fill out the rows, and are dropped again.
    rows = np.repeat(starts[:, None], num_samples, 1)
    rows[..., real] = position(nuts.get_samples(group_by_chain=True))
    samples = jax.tree.map(np.asarray, _continuous(density, density.samples(rows)))
    return samples, int(nuts.get_extra_fields()["diverging"].sum())
