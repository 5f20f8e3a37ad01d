"""The hooks by which a policy says what it sums, and how it draws the arms' values from that.

All that a policy learns is a few running sums for each arm: the *totals*, which a *state* holds.
``increments`` says what a reward adds to them, ``posterior`` fits them, and ``draw`` samples the
fit. ``Policy`` builds the public calls on those hooks.

*Groups* are separate bandits with the same arms in one state, and a *cell* is one arm of one group.
*Lanes* are independent bandits that are run side by side along a last axis, as in a simulation. A
*kernel* is a compiled function. A *propensity* is the chance with which an arm was chosen. The
*expected loss* is what keeping an arm would lose against the best, and a test stops when it is
small.
"""

import functools
import numbers
from collections.abc import Sequence
from dataclasses import field
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import current_hardware
from jaxboot._core.inputs.options import as_probabilities, whole_number
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, Flag, Numbers, OptionalArray, PyTree
from jaxboot.bandits.policies.names import Name, Names
from jaxboot.bandits.policies.totals import add_up_in_jax, add_up_on_host
from jaxboot.random import Noise

LARGEST_VALUE = 1e14  # of a reward, feature or frequency, since sums of squares must fit in float32
_MOST_EXPLORATION_FOR_NOISE = 0.02  # the largest share of decisions, while rewards are few


def exploration_for_learnt_noise(totals: Array) -> Array:
    """Return the share of decisions that a regression with a learnt noise should spread evenly.

    The noise is the rewards' variance about the fit. If that is learnt from the rewards so far, it
    knows nothing of a rare large one until some decision happens on it. The share falls as one over
    the square root of the number of rewards.

    ``Linear`` and ``Hybrid`` give it as their ``least_exploration``. ``totals`` has axes (arm,
    sum), and sum 0 is the count.
    """
    return jnp.minimum(_MOST_EXPLORATION_FOR_NOISE, lax.rsqrt(totals[:, 0].sum(0)))


class RewardModel(Tree):
    """The hooks of a ``Policy``. Totals are float64: NumPy's, or JAX's in an x64 scope."""

    _all_static = True  # no field is a leaf of the pytree, so `jit` keys its programs on them all
    num_arms: int
    floor: float = field(default=0.0, kw_only=True)
    num_draws: int = field(default=1024, kw_only=True)
    num_groups: int | None = field(default=None, kw_only=True)
    _names: Names | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        """Check the options. If ``num_arms`` holds names, keep those and put their count there."""
        arms: Any = self.num_arms
        if not isinstance(arms, numbers.Number | str) and getattr(arms, "shape", None) != ():
            self._set("_names", Names(arms))
            arms = len(arms)
        self._set("num_arms", whole_number("num_arms", arms))
        if self._names is not None and len(self._names) != arms:
            raise ValueError("To change a policy's named arms, use with_arms.")
        if self.num_groups is not None:
            self._set("num_groups", whole_number("num_groups", self.num_groups))
            if self.context_size is not None:
                raise ValueError("A policy with contexts has no num_groups. Make groups features.")
        self._set("num_draws", whole_number("num_draws", self.num_draws, most=2**20))
        self._set("floor", float(as_probabilities("floor", self.floor)))

    @property
    def arms(self) -> Sequence[Name]:
        """The arms' names, or if they have none their numbers."""
        return range(self.num_arms) if self._names is None else self._names.all

    @property
    def _is_built_in(self) -> bool:
        """Whether this is one of the library's own classes, whose hooks allow some shortcuts.

        Those hooks never branch on a numeric option, so such options may be traced. With no
        contexts they also run in NumPy, so a call outside ``jit`` may skip compiling. A user's
        subclass promises neither.
        """
        return type(self).__module__.startswith("jaxboot.")

    @property
    def _num_cells(self) -> int:
        """The rows of the totals: one for each arm of each group.

        It sizes the state, and as a cell's number it marks a row of an update that is to be
        skipped.
        """
        return self.num_arms * (self.num_groups or 1)

    @functools.cached_property
    def _owner(self) -> tuple[tuple[str, Any], ...]:
        """The (name, value) pairs that a state records, and that a policy must match to use it.

        Without that check, sums that were made under other bounds, say, would be silently misread.
        """
        own = {
            "kind": type(self).__name__,
            "num_arms": self.num_arms,
            "num_groups": self.num_groups,
        }
        return tuple((own | self.settings()).items())

    @functools.cached_property
    def num_sums(self) -> int:
        """How many sums an arm has. The first must be its count."""
        return len(self.increments(np.zeros(1)))

    def increments(self, rewards: AnyArray) -> list[tuple[Numbers, Numbers]]:
        """Say what each reward adds to its arm's sums, as pairs of a sum's index and an amount.

        Either may be one number for all rewards. For a count and a total, return ``[(0, 1), (1,
        rewards)]``.
        """
        raise NotImplementedError(f"{type(self).__name__} must define increments.")

    def posterior(self, totals: Array) -> PyTree:
        """Return the arrays that ``draw`` needs, from totals with axes (arm, sum, lane).

        Keep the last axis, since lanes must not be pooled. With groups there is a row for each arm
        of each, so what is pooled over the rows is pooled over all groups.
        """
        raise NotImplementedError(f"{type(self).__name__} must define posterior.")

    def draw(self, noise: Noise, posterior: PyTree, contexts: OptionalArray) -> Array:
        """Draw independent values of the arms, with shape (arms, len(noise)). The largest wins.

        This is the step of Thompson sampling that each policy defines. Each column is one draw of
        every arm. A decision takes the arm with a column's largest value, and many columns give the
        propensities and the summary.

        ``noise`` is the source of random numbers, with methods such as ``normal(shape)``. Its
        length is the number of columns, which is the last axis of every shape that is asked of it.
        ``posterior`` comes from the hook of that name, and any axis of lanes in it broadcasts
        against the columns. ``contexts`` has a row of features for each column, or is None if the
        policy takes none.
        """
        raise NotImplementedError(f"{type(self).__name__} must define draw.")

    def settings(self) -> dict[str, object]:
        """Return the options that give the totals their meaning. A state with others is refused."""
        return {}

    def reward_bounds(self) -> tuple[float, float]:
        """Return the least and the greatest reward. One outside them is refused."""
        return -LARGEST_VALUE, LARGEST_VALUE

    def origin_and_scale(self) -> tuple[float, float]:
        """Return the two numbers by which ``origin + scale * value`` turns a draw into a reward.

        A policy may draw in rescaled units. Summaries and expected losses are reported in the
        rewards' own.
        """
        return 0.0, 1.0

    def draw_cost(self) -> int:
        """Return about how many random numbers one value takes, by which batches are sized."""
        return 1

    def least_exploration(self, totals: Array) -> Array:
        """Return the share of decisions to spread evenly, which keeps every propensity positive.

        For each lane, it is one over the larger of the count of rewards and ``num_draws``. A
        decision spreads this share or the user's ``floor``, whichever is greater.
        """
        xp = current_hardware().xp
        return 1 / xp.maximum(totals[:, 0].sum(0), self.num_draws)

    def chance_above(self, posterior: PyTree, values: Array) -> Array | None:
        """Approximate the chance that a draw exceeds ``values``, which has axes (arm, lane).

        This is optional. A choice among very many arms uses it to find the likely winners from few
        draws. None means that it is not known.
        """
        return None

    def _check_learnt(self, state: PyTree, rewards: AnyArray) -> None:
        """After an update outside ``jit``, raise if the policy can learn nothing from such rewards.

        By default all rewards will do. ``Histogram`` overrides this to refuse a grid that is too
        coarse for them.
        """

    def _knows_scale(self, totals: AnyArray, shared: OptionalArray) -> Flag:
        """Tell whether the options or the rewards so far say how large a reward may be.

        If not, a summary gives no means and the expected loss is infinite, so that no test stops on
        a guess. A policy with unbounded rewards overrides this. ``totals`` has axes (cell, sum),
        and ``shared`` holds any sums that belong to no arm.
        """
        return True

    def _hopeful_posterior(self, totals: Array) -> PyTree:
        """Return a posterior that allows for rewards that each arm has not yet shown.

        The expected loss uses it for an arm's rivals. None means that the usual posterior serves.
        """
        return None

    def _scale_for_periods(self) -> tuple[float, bool] | None:
        """Return the largest reward in the sums' units, and whether a reward may be negative.

        Comparing arms within periods needs both. None means that the policy takes no ``period=``.

        A period is a span, such as a day, with its own base rate. ``Thompson`` overrides this,
        since its sums are the count, the total and the squares that the comparison works on.
        """
        return None

    @property
    def _num_shared_sums(self) -> int:
        """How many sums belong to no arm. If there are any, ``_shared_sums`` gives them.

        ``Hybrid`` keeps in them the regression that all its arms share.
        """
        return 0

    def _shared_sums(
        self, rewards: AnyArray, contexts: AnyArray, frequencies: AnyArray
    ) -> AnyArray:
        """Return the vector that these rows add to the sums that belong to no arm.

        An update calls this only if ``_num_shared_sums`` is positive, so only such a policy defines
        it. ``frequencies`` weights the rows.
        """
        raise NotImplementedError

    def _empty_shared(self, xp: ModuleType) -> OptionalArray:
        """Return shared sums of 0, each stored as two float32 parts, or None if there are none.

        A new state starts from them, and a file's are checked against their shape. The parts lie
        along the first axis, and add up to a float64 sum. ``xp`` is NumPy or ``jax.numpy``.
        """
        return xp.zeros((2, self._num_shared_sums), np.float32) if self._num_shared_sums else None

    def _stand_ins(self) -> dict[str, object]:
        """Return a fixed placeholder for each option that should not make a kernel compile anew.

        A kernel is keyed on the policy with these in place, and gets the true numbers as arrays.
        """
        return {"floor": 0.0}

    def _draw_inputs(self) -> dict[str, PyTree]:
        """Return, by name, fields to set for ``draw`` inside a kernel, as arrays of 32 bits.

        ``draw`` runs outside the x64 scope in which the true options are read, so it sees only the
        placeholders of ``_stand_ins``. ``Histogram`` overrides this to hand its draws the true grid
        of its bins.
        """
        return {}

    def _from_format(self, version: int, totals: np.ndarray) -> np.ndarray:
        """Convert the totals of a file in an earlier format.

        Loading calls this, with axes (cell, sum). A policy overrides it if the meaning of its sums
        has changed since that ``version``, so that old files still load.
        """
        return totals

    @property
    def context_size(self) -> int | None:
        """The number of features in a context, or None if the policy takes no contexts.

        A *context* is the features of one decision. A policy with contexts has no axis of lanes in
        its totals, and defines ``sums`` and ``win_probabilities``.
        """
        return None

    def sums(
        self, cells: AnyArray, rewards: AnyArray, contexts: AnyArray, frequencies: OptionalArray
    ) -> AnyArray:
        """Return what the rows of an update add to the totals, with axes (cell, sum).

        A row is one reward, and counts as many times as ``frequencies`` says. ``cells`` holds
        ``group * num_arms + arm`` for each row. Under a trace, ``_num_cells`` there marks a row to
        skip.
        """
        add = add_up_on_host if isinstance(cells, np.ndarray) else add_up_in_jax
        return add(self.increments, cells, rewards, frequencies, (self._num_cells, self.num_sums))

    def win_probabilities(
        self, posterior: PyTree, context: Array, allowed: Array, arms: Array
    ) -> Array:
        """Return the chance that each of ``arms`` draws the most of the ``allowed`` ones.

        A policy with contexts makes its propensities from this. ``context`` is one decision's, and
        ``allowed`` is a mask of the arms.
        """
        raise NotImplementedError(f"{type(self).__name__} must define win_probabilities.")
