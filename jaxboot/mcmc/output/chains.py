"""``Chains``, which ``jb.metropolis`` returns: the draws, their verdict, and their uses.

The public fields hold the user's parameters, with leading axes (chain, draw). The private ones keep
the sampler's own state and its draws in unbounded coordinates, with axes (draw, coordinate, chain),
so that a run can go on. The *verdict* records which convergence checks failed. A *jump* is a
proposal from the mixture that warm-up fitted to the target. Under ``vmap`` every field gains a
further leading axis of runs.

A ``Model`` is the density of a NumPyro model, and a density *on the host* is called in plain
Python. ``density.inspected(dtype)[0]`` is the density traced in that dtype. ``require_one`` refuses
a method that needs concrete values, if the result is traced or batched.
"""

import functools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from operator import attrgetter, itemgetter
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.placement import brought_back, run_where_it_lies, sent_over
from jaxboot._core.execution.settings import entry_points
from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.functions.bound import Function
from jaxboot._core.inputs.options import central_levels, check_size, require, whole_number
from jaxboot._core.printing import Interval, Summary, list_labels, require_one, warn
from jaxboot._core.tree import Layout, Tree, flatten
from jaxboot._core.types import FLOAT64, AnyArray, Data, PyTree, UserFunction, is_traced, namespace
from jaxboot.mcmc._ensemble import Run
from jaxboot.mcmc._sampling import Drawn, Sampler
from jaxboot.mcmc.output import prediction
from jaxboot.mcmc.output.circles import Circles
from jaxboot.mcmc.output.diagnostics import ess, mcse, nested_r_hat, r_hat
from jaxboot.mcmc.output.evidence import Evidence, draw_from_mixture, estimate_evidence
from jaxboot.mcmc.output.inference_data import to_arviz
from jaxboot.mcmc.output.modes import Modes, Visits, describe_modes, visit_stride
from jaxboot.mcmc.output.outcome import Judged, fields_of, judge_draws
from jaxboot.mcmc.output.prediction import Prediction, central_interval
from jaxboot.mcmc.output.verdict import Sizes, Verdict
from jaxboot.mcmc.target.density import Density, read_arrays, slack_of
from jaxboot.mcmc.target.numpyro_model import Model, bind
from jaxboot.mcmc.warmup.stages import superchain_size
from jaxboot.random import Key, as_key


def _described(samples: list[AnyArray], levels: AnyArray) -> tuple[AnyArray, tuple[AnyArray, ...]]:
    """Return the draws as one float64 array, and each parameter's mean, sd and quantiles.

    This is the part of ``summary`` that runs as one program where large draws lie. The array has
    axes (chain, draw, parameter), and ``levels`` are the two ends of the interval.
    """
    draws = flatten(samples, FLOAT64, 2)
    low, high = namespace(draws).quantile(draws, levels, axis=(0, 1))
    return draws, (draws.mean((0, 1)), draws.std((0, 1)), low, high)


def _spread_over(chains: int, length: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the chain and draw indices of ``count`` draws, as far apart as they can be.

    Each round takes one draw of every chain. The rounds go back evenly from the end of the run.
    ``predict`` evaluates its function at these, since neighbouring draws are much alike.
    """
    round_number, chain = np.divmod(np.arange(count), chains)
    spacing = length // ceil_div(count, chains)
    return chain, length - 1 - round_number * spacing


@entry_points
class Chains(Tree):
    """Draws from many chains, with their diagnostics. It is a pytree.

    >>> chains = jb.metropolis(0, lambda p: -0.5 * p["x"] @ p["x"], {"x": np.zeros(2)})
    >>> chains.samples["x"].shape
    (256, 1000, 2)
    >>> chains.summary().labels
    ['x[0]', 'x[1]']
    """

    samples: PyTree
    """Shaped like the initial position, with leading axes (chain, draw)."""
    log_density: AnyArray
    """The log density at each draw, with axes (chain, draw)."""
    acceptance_rate: AnyArray
    """The share of random-walk moves accepted, over all chains and all steps after warm-up."""
    jump_acceptance_rate: AnyArray
    """The share of jumps accepted, or NaN if there were none."""
    num_invalid: AnyArray
    """Proposals that were rejected because their log density was NaN or +inf."""
    _verdict: Verdict
    _drawn: Drawn  # the sampler's last state, its counts, and the draws in its own coordinates
    _modes_of_visits: AnyArray
    _sizes: Sizes
    _density: Density  # as it was read, before it was put in the precision of the run

    @classmethod
    def _of(cls, outcome: Judged, typed: Density, density: Density, mode: Mode) -> "Chains":
        """Present draws and their verdict. ``typed`` is ``density`` in the run's precision.

        A new, resumed or extended run ends here. ``fields_of`` maps the coordinates to the user's
        parameters, and returns every field but the density.
        """
        fields = fields_of(typed, outcome, mode)
        return cls(*fields, density.with_checksum())  # type: ignore[call-arg]

    @property
    def _run(self) -> Run:
        """The chains' last state and their tuned moves, from which more steps can be taken."""
        return self._drawn.run

    @property
    def _visits(self) -> Visits:
        """An evenly thinned set of the sampler's own draws, with the mode that each lies in.

        The modes' weights and the evidence are estimated from these, which bounds their cost.
        """
        positions, values = self._drawn.draws
        kept = slice(None, None, visit_stride(positions.shape))
        return Visits(positions[kept], values[kept], self._modes_of_visits)

    @property
    def _circles(self) -> Circles:
        """The bounds and periods of the periodic parameters.

        Means and intervals need them, to treat those parameters on a circle.
        """
        return Circles.of(self._density.space, self.samples)

    @property
    def _unrolled(self) -> PyTree:
        """The samples, with each periodic parameter's gathered round its circular mean.

        Draws that straddle a bound then lie in one piece, so their quantiles and sd make sense.
        """
        return self._circles.near_the_means(self.samples, self.samples)

    @property
    def converged(self) -> AnyArray:
        """Whether every check passed. It works under ``jit`` and ``vmap`` too."""
        return self._verdict.converged

    @property
    def num_stuck(self) -> AnyArray:
        """Chains that stood still for far longer than the acceptance rate explains."""
        return self._verdict.num_stuck

    @property
    def modes(self) -> Modes:
        """Each mode's ``weight``, with its ``standard_error``, and its ``centre``.

        >>> def log_density(x):
        ...     return jnp.logaddexp(-50 * (x - 1) ** 2 + jnp.log(3), -50 * (x + 1) ** 2)
        >>> for mode in jb.metropolis(0, log_density, 0.0).modes:
        ...     print(f"{mode.weight:.2f} at {mode.centre:.1f}")
        0.75 at 1.0
        0.25 at -1.0
        """
        if self.log_density.ndim > 2:
            return jax.vmap(attrgetter("modes"))(self)
        step = visit_stride(self._drawn.draws.position.shape)
        samples = jax.tree.map(lambda leaf: leaf[:, ::step], self.samples)
        return describe_modes(self._visits, samples, self._run.moves.mixture.room, self._circles)

    def extend(self, num_samples: int) -> "Chains":
        """Draw ``num_samples`` more from each chain, and judge the old and new draws together.

        >>> jb.metropolis(0, lambda x: -x * x / 2, 0.0).extend(500).samples.shape
        (256, 1500)
        """
        require_one("extend", self._is_single_and_concrete)
        chains, length = self.log_density.shape
        count = whole_number("num_samples", num_samples)
        size = (length + count) * chains * (self._density.size_of_a_draw() + 1)
        check_size("The draws", size, 2**30, "Go on with resume=, which keeps only the new ones.")
        self._check_room_for(count * int(self._sizes.thin))
        home = home_of(self.samples)
        dtype = self._run.state.position.dtype
        # The new draws are taken in the run's precision, on the device where the samples lie.
        mode = Mode.of(home=home, dtype=dtype, mesh=self._density.mesh)
        with self._as_sampled("extend") as density, mode.scope():
            earlier = Drawn(mode.fetch(self._run), mode.fetch(self._drawn.tally), self._drawn.draws)
            drawn = Sampler(density, earlier, mode, count)(int(self._sizes.thin))
            outcome = judge_draws(density, drawn, mode.fetch(self._sizes), mode)
        longer = Chains._of(outcome, density, self._density, mode)
        if not longer.converged:
            warn(longer.verdict())
        return longer

    def _check_room_for(self, steps: int) -> None:
        """Refuse to extend or resume a run by so many steps that their numbers would wrap round.

        A step's 32-bit number keys its random numbers, which would then repeat.
        """
        require(
            steps < 2**32 and self._run.step < np.uint32(2**32 - steps),
            "A run can take 2**32 steps in all. Start a new one from its last draws.",
        )

    def log_evidence(self) -> Evidence:
        """The log marginal likelihood, for comparing models, with its ``standard_error``.

        It is the logarithm of the density's integral within its bounds, by Meng and Wong's (1996)
        bridge sampling. A NumPyro model needs proper priors. A log density must be log prior plus
        log likelihood, with all their constants. Under ``jit`` it is NaN unless the run converged.

        >>> evidence = jb.metropolis(0, lambda x: -x * x / 2, 0.0).log_evidence()
        >>> print(f"{evidence.value:.2f}, exact {np.log(2 * np.pi) / 2:.2f}")
        0.92, exact 0.92
        """
        if self.log_density.ndim > 2:
            return jax.vmap(Chains.log_evidence)(self)
        # The number of fresh draws is bounded by the cost of evaluating them, and by their memory.
        count = min(2**12 if self._density.is_costly else 2**15, 2**22 // self._density.layout.size)
        # Under a trace nothing can warn, and the density cannot be checked for a change.
        if not runs_now(self):
            density = self._density.inspected(self._run.state.position.dtype)[0]
            evidence = estimate_evidence(
                density, self._run, self._visits, draw_from_mixture(self._run, count)
            )
            return jax.tree.map(lambda x: jnp.where(self.converged, x, np.nan), evidence)
        if not self.converged:
            warn(f"The evidence is no better than the draws. {self.verdict()}")
        with self._as_sampled("log_evidence") as density, np.errstate(all="ignore"):
            inputs = self._run, self._visits, draw_from_mixture(self._run, count)
            return estimate_evidence(density, *jax.tree.map(np.asarray, inputs))

    @contextmanager
    def _as_sampled(self, task: str) -> Iterator[Density]:
        """Yield the density in the run's precision, or refuse ``task`` if it has changed.

        The user's function may read outside data that has changed since, and would then no longer
        match the draws. So it is evaluated again at the chains' last positions. ``task`` names the
        method. A *noisy* density, whose value may be a random estimate, cannot be checked so,
        and has a checksum of its data instead.
        """
        positions, values = jax.tree.map(np.asarray, self._run.state)
        with jax.enable_x64(positions.dtype == FLOAT64):
            density = self._density.inspected(positions.dtype)[0]
            if density.noisy:
                has_changed = self._density.data_has_changed
            else:
                change = abs(density.evaluate(positions) - values)
                is_undefined_now = np.isnan(change) & np.isfinite(values)
                has_changed = bool(((change > slack_of(values)) | is_undefined_now).any())
            if has_changed:
                raise ValueError(
                    f"{task} needs the density that was sampled, but an array or a variable "
                    "that it uses has changed since. Restore that, or sample again."
                )
            yield density

    def interval(self, level: float = 0.95) -> Interval:
        """Each parameter's central posterior interval. It works under ``jit`` too.

        That of a periodic parameter lies round its mean, so one end may pass a bound.
        """
        if self.log_density.ndim > 2:
            return jax.vmap(lambda chains: chains.interval(level))(self)
        pooled = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), self._unrolled)
        return central_interval(pooled, level)

    def verdict(self) -> str:
        """In plain words: whether the run converged, and if not, what to change."""
        require_one("verdict", self._is_single_and_concrete)
        sentences = ["Converged."]
        if not self.converged:
            names = self._density.layout.names("x")
            effects = []
            if isinstance(self._density, Model) and self._verdict.cause == "stuck":
                effects = self._density.centred_effects(self.samples)
            explanation = self._verdict.explanation(names, self._sizes, self._run, effects)
            sentences = ["Not converged.", explanation]
        if isinstance(self._density, Model) and not self._density.observes:
            sentences.insert(1, "The model observes no data, so this is its prior; see args=.")
        return " ".join(sentences)

    def table(self) -> tuple[list[str], np.ndarray]:
        """Each parameter's name, and the draws as one array of shape (chain, draw, parameter)."""
        require_one("table", self._is_single_and_concrete)
        samples = jax.tree.map(np.asarray, self.samples)
        return Layout.of(samples, 2).names("x"), flatten(samples, FLOAT64, 2)

    def summary(self, level: float = 0.95) -> Summary:
        """Each parameter's estimates and diagnostics, and the verdict."""
        require_one("summary", self._is_single_and_concrete)
        levels = central_levels(level)
        names = Layout.of(self.samples, 2).names("x")
        # Small draws are summarised in NumPy, and large ones on the accelerator if there is one.
        leaves = brought_back(jax.tree.leaves(self._unrolled))
        samples = sent_over(leaves, home_of(self.samples))
        draws, (mean, sd, low, high) = run_where_it_lies(_described, samples, np.array(levels))
        if self._density.space.periodic:
            means = self._circles.means(self.samples, lambda leaf: leaf.mean((0, 1)))
            mean = flatten(jax.tree.map(np.asarray, means), FLOAT64)
        columns = {
            "mean": mean,
            "sd": sd,
            "low": low,
            "high": high,
            "mcse": mcse(draws),
            "ess_bulk": ess(draws).round(),
            "ess_tail": ess(draws, "tail").round(),
            "r_hat": r_hat(draws),
        }
        if (size := superchain_size(len(draws))) > 1:
            columns["nested_r_hat"] = nested_r_hat(draws, size)
        title = f"{self._title()}; {100 * level:g}% intervals"
        return Summary(title, names, columns, self._notes(), np.asarray(columns["sd"]))

    def predict(
        self,
        function: UserFunction,
        *args: Data,
        key: Key = None,
        num_draws: int = 4000,
        keep: str | Collection[str] = (),
    ) -> Prediction:
        """``function(position, *args)`` at draws spread over all chains.

        With a ``key`` it is ``function(key, position, *args)``, which can add observation noise.
        One that JAX cannot trace runs in Python.

        The fitted NumPyro model is called as ``function(*args)``, with the keywords of the fit,
        and needs a ``key``. It gives new observations, and its deterministic sites. Sites
        that are named in ``keep``, such as a covariate, stay at the values that ``args`` give.
        """
        density: Any = self._density
        # This is None unless the function is the fitted NumPyro model.
        model = density.as_fitted(function, len(args)) if isinstance(density, Model) else None
        if model is not None and key is None:
            raise TypeError("A model draws its observations at random, so predict needs key=.")
        keep = [keep] if isinstance(keep, str) else list(keep)
        if keep and model is None:
            raise TypeError("keep names observed sites, so predict needs the fitted NumPyro model.")
        chains, length = self.log_density.shape
        count = min(whole_number("num_draws", num_draws), chains * length)
        chosen = _spread_over(chains, length, count)
        inputs = [jax.tree.map(lambda leaf: leaf[chosen], self.samples)]
        if key is not None:
            inputs.insert(0, jax.random.split(as_key(key), count))
        # Here this means that the samples are NumPy's float64, and the predictions will be too.
        on_host = namespace(self.samples) is np and runs_now(inputs, args)
        with jax.enable_x64(on_host or jax.enable_x64.value):
            if model is not None:
                first = jax.tree.map(itemgetter(0), inputs)
                # ``predictive`` simulates the model at one draw. A trial at the first tells
                # ``bind`` whether the model's data can be traced, or must be constants.
                on_data = bind(model, args, lambda bound: density.predictive(bound, keep, *first))
                bound = Function.of(functools.partial(density.predictive, on_data, keep))
            else:
                bound = Function.of(function, *read_arrays("args", args, integers=False))
            draws = prediction.values_of(bound, inputs, runs_now(inputs, args), model is not None)
        return Prediction(jax.tree.map(np.asarray, draws) if on_host else draws)

    def to_arviz(self) -> Any:
        """An ``InferenceData`` under ArviZ 0.23, and its successor the ``DataTree`` under 1.x.

        A NumPyro model adds its observed data and their pointwise log likelihood, for ``az.loo``.
        That is thinned to some 16 million values, but no further than to about 1,000 draws.
        """
        require_one("to_arviz", self._is_single_and_concrete)
        if not isinstance(self._density, Model):
            return to_arviz(self.samples, self.log_density, None)
        with self._as_sampled("to_arviz") as model:
            return to_arviz(self.samples, self.log_density, cast(Model, model))

    def __repr__(self) -> str:
        if not self._is_single_and_concrete:
            return "<Metropolis chains; traced or batched>"
        return "\n".join([self._title(), *self._notes()])

    @property
    def _is_single_and_concrete(self) -> bool:
        """Whether this is a single run with concrete values, neither traced nor batched."""
        return not is_traced(self) and np.ndim(self.log_density) == 2

    def _title(self) -> str:
        """Return the heading of the printed result and of its summary."""
        title = "Metropolis: {:,} chains of {:,} draws".format(*self.log_density.shape)
        return f"{title}, with the density on the host" if self._density.on_host else title

    def _notes(self) -> list[str]:
        """Return the printed lines on acceptance, on the modes, and on convergence."""
        jumps = ""
        if not np.isnan(self.jump_acceptance_rate):
            jumps = f", {self.jump_acceptance_rate:.0%} of jumps"
        return [
            f"Accepted: {self.acceptance_rate:.0%} of steps{jumps}. Stuck chains: "
            f"{int(self.num_stuck):,}. Invalid proposals: {int(self.num_invalid):,}.",
            *self._mode_lines(),
            self.verdict(),
        ]

    def _mode_lines(self) -> Iterator[str]:
        """Yield a line with the weight and centre of each mode, if there are several."""
        if self._run.moves.mixture.count == 1 or len(modes := self.modes) == 1:
            return
        names = Layout.of(self.samples, 2).names("x")
        for i, row in enumerate(np.asarray(flatten(modes.centre, np.float32, 1))):
            centre = [f"{name} = {value:.3g}" for name, value in zip(names, row, strict=True)]
            weight = f"{modes.weight[i]:.3f} +- {modes.standard_error[i]:.3f}"
            yield f"Mode {i + 1}: weight {weight}, at {list_labels(centre, np.ones(len(row)))}."
