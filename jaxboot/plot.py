"""Pictures of results. Each draws on matplotlib axes, new ones by default, and returns them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxboot._inputs import check_level
from jaxboot._summary import import_extra
from jaxboot.bandits import Simulation
from jaxboot.mcmc import Chains

__all__ = ["density", "regret", "trace"]

_MOST_PANELS = 12


def _panels(count: int, axes: Any, size: tuple[float, float], columns: int = 1) -> list[Any]:
    if axes is not None:
        given = list(np.ravel(axes))
        if len(given) < count:
            raise ValueError(f"This plot needs {count} axes, but got {len(given)}.")
        return given[:count]
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    pyplot = import_extra("matplotlib.pyplot", "plot")
    figure = pyplot.figure(figsize=(size[0] * columns, size[1] * rows + 0.4), layout="constrained")
    return [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _parameters(chains: Chains, names: Sequence[str] | None) -> dict[str, np.ndarray]:
    labels, draws = chains.table()
    wanted = [names] if isinstance(names, str) else names
    chosen = {
        label: draws[..., i]
        for i, label in enumerate(labels)
        if wanted is None or label in wanted or label.partition("[")[0] in wanted
    }
    if not chosen:
        raise ValueError(f"No parameter is named {names}. There are: {', '.join(labels)}.")
    return dict(list(chosen.items())[: _MOST_PANELS if names is None else None])


def trace(
    chains: Chains, names: Sequence[str] | None = None, *, num_chains: int = 4, axes: Any = None
) -> list[Any]:
    """The paths of a few chains over the 5% to 95% range of all, one parameter a panel.

    Args:
        names: Parameters such as ``"beta"`` or ``"beta[2]"``; by default the first twelve.

    >>> len(jb.plot.trace(jb.metropolis(0, lambda x: -x @ x, np.zeros(2))))
    2
    """
    parameters = _parameters(chains, names)
    panels = _panels(len(parameters), axes, (8, 1.5))
    for ax, (name, draws) in zip(panels, parameters.items(), strict=True):
        ax.fill_between(
            range(draws.shape[1]), *np.quantile(draws, [0.05, 0.95], axis=0), color="0.85"
        )
        ax.plot(draws[:: max(len(draws) // num_chains, 1)][:num_chains].T, linewidth=0.5)
        ax.set_ylabel(name)
    panels[-1].set_xlabel("draw")
    return panels


def density(chains: Chains, names: Sequence[str] | None = None, *, axes: Any = None) -> list[Any]:
    """Each parameter's histogram, with the outlines of the two halves of the chains.

    >>> len(jb.plot.density(jb.metropolis(0, lambda x: -x @ x, np.zeros(2)), ["x[1]"]))
    1
    """
    parameters = _parameters(chains, names)
    panels = _panels(len(parameters), axes, (3, 2.2), columns=3)
    for ax, (name, draws) in zip(panels, parameters.items(), strict=True):
        edges = np.histogram_bin_edges(draws, 60, np.quantile(draws, [0.0005, 0.9995]))
        ax.hist(draws.ravel(), edges, density=True, color="0.85")
        for half in np.array_split(draws, min(len(draws), 2)):
            ax.hist(half.ravel(), edges, density=True, histtype="step")
        ax.set(xlabel=name, yticks=[])
    return panels


def regret(
    runs: Simulation | Mapping[str, Simulation], level: float = 0.9, *, axes: Any = None
) -> Any:
    """Mean regret over time, in a band that holds ``level`` of the replications.

    A mean above its band shows that a few replications got stuck.

    >>> run = jb.bandits.simulate(0, jb.bandits.Thompson(2), jb.bandits.Bernoulli([0.1, 0.9]), 500)
    >>> jb.plot.regret({"Thompson": run}).get_ylabel()
    'regret'
    """
    check_level(level)
    (ax,) = _panels(1, axes, (6.5, 3.6))
    for name, run in runs.items() if isinstance(runs, Mapping) else [(None, runs)]:
        totals = np.asarray(run.regret)
        (line,) = ax.plot(run.steps, totals.mean(0), label=name)
        band = np.quantile(totals, [(1 - level) / 2, (1 + level) / 2], axis=0)
        ax.fill_between(run.steps, *band, color=line.get_color(), alpha=0.15, linewidth=0)
    ax.set(xlabel="step", ylabel="regret")
    if isinstance(runs, Mapping):
        ax.legend()
    return ax
