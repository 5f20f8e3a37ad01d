"""A second opinion from NumPyro's NUTS."""

from dataclasses import dataclass
from statistics import NormalDist

import jax
import numpy as np

from jaxboot._core.options import whole_number
from jaxboot._core.report import Summary
from jaxboot._core.settings import entry_point
from jaxboot._core.trees import Layout, flatten
from jaxboot._core.types import FLOAT64, AnyArray, PyTree
from jaxboot.mcmc._chains import Chains
from jaxboot.mcmc._diagnostics import ess, mcse, r_hat
from jaxboot.random import Key, as_key

_NUM_CHAINS = 4
_FALSE_ALARM_RATE = 1e-3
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
    where four of the chains ended, so it may miss a mode that they missed.

    Args:
        samples: Draws of your own sampler, shaped as ``chains.samples``, to check instead.
        num_samples: Draws from each of four NUTS chains.

    >>> chains = jb.metropolis(0, lambda x: -jnp.cosh(x), 0.0)
    >>> jb.mcmc.check_against_nuts(1, chains).passed
    True
    """
    names, draws = chains.table()
    if samples is not None:
        if Layout.of(samples, 2) != Layout.of(chains.samples, 2):
            raise ValueError("samples must be shaped as chains.samples, with axes (chain, draw).")
        draws = flatten(jax.tree.map(np.asarray, samples), FLOAT64, 2)
    lengths = whole_number("num_warmup", num_warmup), whole_number("num_samples", num_samples, 4)
    nuts_samples, divergences = _run_nuts(key, chains, *lengths)
    theirs = flatten(nuts_samples, FLOAT64, 2)

    # A deterministic site that is constant, up to rounding, has nothing to compare.
    varies = np.ptp(theirs, axis=(0, 1)) > 1e-12 * np.abs(theirs).max((0, 1))
    columns = {}
    for name, quantity in _QUANTITIES.items():
        difference = _estimate(draws, quantity) - _estimate(theirs, quantity)
        error = np.hypot(mcse(draws, quantity), mcse(theirs, quantity))
        columns[name] = difference
        with np.errstate(divide="ignore", invalid="ignore"):
            columns[f"{name}_z"] = np.where(varies, difference / error, 0)
    worst = np.max([np.abs(columns[f"{name}_z"]) for name in _QUANTITIES], axis=0)
    # The errors are themselves estimates, hence the extra half.
    limit = 0.5 - NormalDist().inv_cdf(_FALSE_ALARM_RATE / (2 * len(_QUANTITIES) * len(names)))
    mixed = varies.any() and ((r_hat(theirs) < 1.02) & (ess(theirs) > 200))[varies].all()
    passed = bool(mixed and (worst < limit).all())
    if passed:
        verdict = f"Passed: every difference is within {limit:.1f} Monte Carlo errors."
    elif mixed:
        index = np.argmax(worst)
        verdict = f"Failed: {names[index]} differs by {worst[index]:.1f} Monte Carlo errors."
    else:
        verdict = "No verdict: NUTS did not mix. Raise num_samples and num_warmup."
    title = "Differences from NUTS, and each in Monte Carlo errors (z)"
    notes = [f"NUTS divergences: {divergences:,}.", verdict]
    return NutsCheck(passed, Summary(title, names, columns, notes), nuts_samples)


def _estimate(draws: np.ndarray, quantity: str | float) -> np.ndarray:
    if isinstance(quantity, str):
        return draws.mean((0, 1)) if quantity == "mean" else draws.std((0, 1))
    return np.quantile(draws, quantity, axis=(0, 1))


def _run_nuts(key: Key, chains: Chains, num_warmup: int, num_samples: int) -> tuple[PyTree, int]:
    from numpyro.infer import MCMC, NUTS

    ends = np.asarray(chains._run.state.position, FLOAT64).T
    starts = ends[np.linspace(0, len(ends) - 1, _NUM_CHAINS).astype(int)]
    # Whitening is a linear change of variable: it alters no answer, and spares NUTS long trees.
    centre, factor = ends.mean(0), np.asarray(chains._run.moves.fit.factor, FLOAT64)
    with jax.enable_x64(True):
        density = chains._density.in_type(FLOAT64)

        def position(white: AnyArray) -> AnyArray:
            return centre + jax.numpy.matmul(white, factor.T)

        def potential(white: AnyArray) -> AnyArray:
            return -density.of_row(position(white))

        kernel = NUTS(potential_fn=potential, target_accept_prob=0.9)
        nuts = MCMC(
            kernel,
            num_warmup=num_warmup,
            num_samples=num_samples,
            num_chains=_NUM_CHAINS,
            chain_method="vectorized",
            progress_bar=False,
        )
        nuts.run(as_key(key), init_params=np.linalg.solve(factor, (starts - centre).T).T)
        samples = density.samples(position(nuts.get_samples(group_by_chain=True)))
        return jax.tree.map(np.asarray, samples), int(nuts.get_extra_fields()["diverging"].sum())
