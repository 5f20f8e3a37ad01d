"""Environments for a simulated policy to act in.

An environment says what each arm pays at each *step*, or decision. Its randomness is a hash of the
step's number and of a *stream*, the words of a random key. Each *replication*, or independent run
of the policy, has its own. So a *batch*, the steps between two updates of the policy, can be made
twice, once for its contexts (features) and once for its rewards, and be the same. Whatever changes
over time is kept apart from the environment, in a replication's *world*.

The simulator calls the hooks of ``Environment`` for one replication at a time, under ``vmap``. It
counts *regret* from the arms' means: the best one's less the chosen one's.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.functions.bound import Function
from jaxboot._core.inputs.alignment import (
    check_row_order,
    is_unlabelled,
    labels_of,
    places_of,
    select_labelled,
)
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import (
    as_probabilities,
    check_positive,
    check_range,
    check_size,
    check_whole,
    whole_number,
)
from jaxboot._core.tree import Tree, static
from jaxboot._core.types import AnyArray, Data, PyTree, is_traced
from jaxboot.bandits.policies.inputs import check_numbers
from jaxboot.bandits.policies.model import LARGEST_VALUE, RewardModel
from jaxboot.bandits.policies.names import by_row_number
from jaxboot.random import Address, Purpose, beta_at, to_index, to_normal, to_uniform


class Outcome(NamedTuple):
    """One step of your own environment, ``function(key, step) -> Outcome``.

    ``rewards`` is what each arm would pay, and ``means`` what each pays on average, from which
    regret is counted. The policy sees only ``context`` and the reward of the arm it chose.

    >>> def drifting(key, step):
    ...     means = jnp.array([0.5, step / 1000])
    ...     return jb.bandits.Outcome(jax.random.bernoulli(key, means), means)
    >>> jb.bandits.simulate(0, jb.bandits.Thompson(2), drifting, 1000, 10).steps[-1].item()
    1000
    """

    rewards: Data
    means: Data
    context: Data = None


class Round(NamedTuple):
    """What an environment holds for one batch of steps."""

    means: AnyArray  # (arms,) or (steps, arms)
    pay: Callable[[Array], Array]  # from the arm chosen at each step to its reward
    contexts: Array | None = None


class Environment(Tree):
    """The base of all environments, which holds what every replication shares.

    A subclass gives ``round`` and, if it changes over time, ``start`` and ``evolve``. ``_arms``
    holds the labels of its arms, if the user's values had any.
    """

    _arms: tuple[Hashable, ...] | None = static(default=None, kw_only=True, repr=False)

    def for_policy(self, policy: RewardModel) -> "Environment":
        """Return it with its arms in the policy's order, if both have labels for them.

        ``simulate`` calls this first, since its compiled loop knows arms only by number. A policy
        with names refuses labels that differ from them, and one without takes the arms in the order
        given.
        """
        if self._arms is None:
            return self
        # For each of the policy's arms, its place among the labels; None if one is not there.
        places = places_of(self._arms, policy.arms)
        if not places:  # one side may have as text the labels that the other has as numbers
            places = places_of([*map(str, self._arms)], map(str, policy.arms))
        bare = self._replace(_arms=None)
        if places is not None and len(places) == len(self._arms):
            return bare.reordered(np.array(places))
        if policy._names is None:  # the policy knows its arms only by number
            return bare
        odd = next(iter(set(self._arms) ^ set(policy.arms)), "one twice")
        raise ValueError(
            f"The environment must be labelled by every arm of the policy and no other, but "
            f"differs in {odd!r}."
        )

    def reordered(self, places: np.ndarray) -> "Environment":
        """Return the environment whose arm ``i`` is this one's arm ``places[i]``.

        By default every array has the arms on its first axis. A subclass that differs overrides
        this.
        """
        return jax.tree.map(lambda array: array[places], self)

    def _keep_labels(self, values: Data) -> Data:
        """Note which arm each entry or column is labelled with, and return a dict's values.

        Constructors pass the user's values through it, so that ``for_policy`` can match arms by
        label. Other values come back as they are, and pandas' default labels count as none.
        """
        labels = None if is_unlabelled(values) else labels_of(values)
        self._set("_arms", None if labels is None else tuple(labels))
        return list(values.values()) if isinstance(values, Mapping) else values

    def start(self, stream: AnyArray) -> PyTree:
        """Return a replication's first world, or None if the environment never changes.

        An override draws whatever will change, such as the arms' means, from the replication's
        stream.
        """
        return None

    def round(self, world: PyTree, stream: AnyArray, steps: Array) -> Round:
        """Return the means, rewards and contexts of the steps with these numbers.

        Every subclass defines it. The simulator calls it for the contexts and again for the
        rewards, so it must depend on its arguments alone.
        """
        raise NotImplementedError

    def evolve(
        self, world: PyTree, stream: AnyArray, num_steps: int
    ) -> tuple[PyTree, Array | None]:
        """Return the world after a batch of steps, and which arms were replaced, or None.

        The simulator calls it after each batch, with a new stream, and makes the policy forget the
        arms that the mask marks. By default nothing changes.
        """
        return world, None


def _table(
    name: str, values: Data, ndim: int, low: float = -LARGEST_VALUE, high: float = LARGEST_VALUE
) -> AnyArray:
    """Return the user's values in float32, once their number of axes and range are checked.

    Constructors read their arrays by this, so that a NaN or a value too large for a policy's sums
    is refused by ``name`` before any simulation runs.
    """
    array = as_numbers(name, values)
    if array.ndim != ndim or array.size == 0:
        raise ValueError(
            f"{name} must have {ndim} axes and not be empty, but has shape {array.shape}."
        )
    check_range(name, array, low, high)
    return array.astype(np.float32)


def _words(stream: AnyArray, steps: Array) -> list[Array]:
    """Return four arrays of random 32-bit words, each with an entry for every step.

    They are all the randomness of a round. A step's words are a hash of its number and the stream,
    and depend on nothing else.
    """
    return Address(stream, steps).words(Purpose.SIMPLE)


def _clicks(means: AnyArray, stream: AnyArray, steps: Array) -> Round:
    """Return a round in which each arm pays 1 with the probability in ``means``, or else 0.

    ``Bernoulli`` and ``Churn`` share it. Only one arm is paid at a step, so one uniform serves all.
    """
    uniform = to_uniform(_words(stream, steps)[0])
    return Round(means, lambda arms: (uniform < means[arms]).astype(jnp.float32))


class Bernoulli(Environment):
    """Each arm pays 1 with its probability, and otherwise 0.

    Here and in the other environments, a dict or a Series is matched to named arms by its labels.

    >>> run = jb.bandits.simulate(0, jb.bandits.Thompson(2), jb.bandits.Bernoulli([0.1, 0.9]), 500)
    >>> bool(run.regret[:, -1].mean() < 10)
    True
    """

    probabilities: AnyArray

    def __init__(self, probabilities: Data) -> None:
        chances = as_probabilities("probabilities", self._keep_labels(probabilities))
        self._set("probabilities", _table("probabilities", chances, 1))

    def round(self, world: PyTree, stream: AnyArray, steps: Array) -> Round:
        """Return the arms' fixed probabilities, and a click or none for each of these steps."""
        return _clicks(self.probabilities, stream, steps)


class Gaussian(Environment):
    """Each arm pays its mean plus normal noise, with one ``sd`` for all or one each.

    >>> jb.bandits.Gaussian([0.0, 0.5], sd=2).sd.shape
    (2,)
    """

    means: AnyArray
    sd: AnyArray

    def __init__(self, means: Data, sd: Data = 1.0) -> None:
        self._set("means", _table("means", self._keep_labels(means), 1))
        if self._arms is not None and labels_of(sd) is not None and not is_unlabelled(sd):
            # Both are labelled, so ``sd`` is put in the order of the arms of ``means``.
            places = places_of(labels_of(sd) or (), self._arms)
            if places is None:
                raise ValueError("sd must be labelled by the same arms as means.")
            sd = select_labelled(sd, places)
        else:
            check_row_order({"means": means, "sd": sd})
        sd_of_each = as_numbers("sd", sd) * np.ones(self.means.shape)
        self._set("sd", _table("sd", sd_of_each, ndim=1, low=0))

    def round(self, world: PyTree, stream: AnyArray, steps: Array) -> Round:
        """Return the fixed means, and pay each step's chosen arm its mean plus scaled noise."""
        noise = to_normal(*_words(stream, steps)[:2])
        return Round(self.means, lambda arms: self.means[arms] + self.sd[arms] * noise)


class Logged(Environment):
    """Each arm pays a reward drawn from those that it earned in a log.

    >>> jb.bandits.Logged(arms=[0, 1, 1], rewards=[5, 0, 20]).means
    array([ 5., 10.], dtype=float32)
    """

    sizes: AnyArray  # how many rewards each arm has
    starts: AnyArray  # where each arm's begin in ``rewards``
    rewards: AnyArray  # sorted by arm
    means: AnyArray

    def __init__(self, arms: Data, rewards: Data) -> None:
        check_row_order({"arms": arms, "rewards": rewards})
        labels = np.asarray(as_numbers("arms", arms))
        values = _table("rewards", rewards, ndim=1)
        if labels.shape != values.shape:
            raise ValueError(f"arms has shape {labels.shape}, but rewards has {values.shape}.")
        # Arms must be whole numbers from 0. Each needs a reward, so none can reach the log's size.
        check_numbers("arms", labels, len(labels))
        labels = labels.astype(np.int32)
        self._set("sizes", np.bincount(labels).astype(np.int32))
        if not self.sizes.all():
            raise ValueError(f"The log has no reward for arm {self.sizes.argmin()}.")
        self._set("starts", (self.sizes.cumsum() - self.sizes).astype(np.int32))
        self._set("rewards", values[labels.argsort(kind="stable")])
        self._set("means", (np.bincount(labels, values) / self.sizes).astype(np.float32))

    def round(self, world: PyTree, stream: AnyArray, steps: Array) -> Round:
        """Return the arms' means in the log, and pay each step from its chosen arm's rewards."""
        word, spare, _, _ = _words(stream, steps)

        def pay(arms: Array) -> Array:
            """Pick one of each chosen arm's logged rewards, uniformly and with replacement."""
            # Two words give a uniform index below the arm's size, which is at most 2**31.
            rows = self.starts[arms] + to_index(word, spare, self.sizes[arms], 2**31)
            return self.rewards[rows]

        return Round(self.means, pay)


class Labelled(Environment):
    """Rows of labelled data, drawn with replacement, as a contextual problem.

    Args:
        labels: Class numbers from 0.
        payoffs: What each arm pays for each class, with shape (classes, arms). A third axis
            lists equally likely payments. By default the arm of the right class pays 1.

    >>> data = jb.bandits.Labelled(np.eye(2), labels=[0, 1])
    >>> run = jb.bandits.simulate(0, jb.bandits.Linear(2, 2), data, 500, 10)
    >>> bool(run.reward[:, -1].mean() > 450)
    True
    """

    contexts: AnyArray  # (row, feature)
    payoffs: AnyArray  # (class, arm, payment)
    labels: AnyArray

    def __init__(self, contexts: Data, labels: Data, payoffs: Data = None) -> None:
        check_row_order({"contexts": contexts, "labels": labels})
        self._set("contexts", _table("contexts", contexts, 2))
        classes = _table("labels", labels, ndim=1, low=0)
        check_whole("labels", classes)
        if len(classes) != len(self.contexts):
            raise ValueError("labels must hold one class number for each row of contexts.")
        if payoffs is None:
            advice = "Number the classes from 0."
            check_size("The payoffs", (int(classes.max()) + 1) ** 2, 2**28, advice)
        # A DataFrame that is indexed by class number is sorted by it. Its columns may label arms.
        payoffs = by_row_number(payoffs)
        self._keep_labels(payoffs)
        table: AnyArray
        if payoffs is None:
            table = np.eye(int(classes.max()) + 1)
        else:
            table = as_numbers("payoffs", payoffs)
        if table.ndim == 2:  # each arm has one sure payment for each class
            table = table[..., None]
        self._set("payoffs", _table("payoffs", table, ndim=3))
        check_range("labels", classes, 0, len(self.payoffs) - 1)
        self._set("labels", classes.astype(np.int32))

    def reordered(self, places: np.ndarray) -> Environment:
        """Reorder the arms for ``for_policy``, in place of the default.

        Only the payoffs have arms, and on their second axis.
        """
        return self._replace(payoffs=self.payoffs[:, places])

    def round(self, world: PyTree, stream: AnyArray, steps: Array) -> Round:
        """Draw a row of the data for each step, whose features are its context.

        The row's class gives the arms' means, with axes (step, arm), and the chosen arm pays one of
        its payments for that class at random.
        """
        row_word, row_spare, payment_word, payment_spare = _words(stream, steps)
        # Two words give a uniform index below the third argument, which is at most 2**31.
        rows = to_index(row_word, row_spare, len(self.labels), 2**31)
        labels = self.labels[rows]
        payments = to_index(payment_word, payment_spare, self.payoffs.shape[2], 2**31)
        means = self.payoffs.mean(2)[labels]
        return Round(means, lambda arms: self.payoffs[labels, arms, payments], self.contexts[rows])


class Churn(Environment):
    """Bernoulli arms with Beta(``a``, ``b``) means, one of them replaced at ``rate`` a step.

    Replacements take effect at the end of a batch, and reset the policy's slot.

    >>> run = jb.bandits.simulate(0, jb.bandits.Thompson(10), jb.bandits.Churn(10, 0.001), 100, 4)
    >>> run.pulls.shape
    (4, 100, 10)
    """

    num_arms: int
    rate: float
    a: float = 4.0
    b: float = 4.0

    def __post_init__(self) -> None:
        """Check the options, and keep them as Python floats."""
        whole_number("num_arms", self.num_arms)
        if is_traced(self.rate, self.a, self.b):
            raise TypeError("Churn's rate, a and b cannot be traced. Make them static arguments.")
        self._set("rate", float(as_probabilities("rate", self.rate)))
        check_positive("a and b", np.array([self.a, self.b]))
        self._set("a", float(self.a))
        self._set("b", float(self.b))

    def start(self, stream: AnyArray) -> Array:
        """Give the simulator a replication's first world: a mean for each arm, from the Beta."""
        address = Address(stream, lax.iota(jnp.uint32, self.num_arms))
        return beta_at(address, jnp.float32(self.a), jnp.float32(self.b))

    def round(self, world: Array, stream: AnyArray, steps: Array) -> Round:
        """Pay clicks for these steps, by the means that the arms now have in ``world``."""
        return _clicks(world, stream, steps)

    def evolve(self, world: Array, stream: AnyArray, num_steps: int) -> tuple[Array, Array]:
        """Replace arms at random after a batch, and return the new means and a mask of those arms.

        A replaced arm gets a new mean from the Beta distribution, and the policy then forgets it.
        """
        # Each arm gets a random word, which is independent of those that draw its new mean.
        word = Address(stream, lax.iota(jnp.uint32, self.num_arms)).words(Purpose.CHOICE)[0]
        # An arm is replaced at least once with chance 1 - (1 - rate / num_arms) ** num_steps.
        chance = -jnp.expm1(num_steps * jnp.log1p(-jnp.float32(self.rate) / self.num_arms))
        replaced = to_uniform(word) < chance
        return jnp.where(replaced, self.start(stream), world), replaced


class Custom(Environment):
    """A user's ``function(key, step) -> Outcome`` as an environment.

    ``fingerprint`` identifies what the function computes, so that a changed one is compiled anew.
    """

    function: Function
    fingerprint: str = ""

    def round(self, world: PyTree, stream: AnyArray, steps: Array) -> Round:
        """Call the user's function for each step, with a key that is hashed from its number.

        Its rewards and means get axes (step, arm), and each step is paid the reward of its chosen
        arm.
        """
        key_words = jnp.stack(_words(stream, steps)[:2], 1)
        keys = jax.random.wrap_key_data(key_words, impl="threefry2x32")
        outcome = jax.vmap(self.function)(keys, steps.astype(jnp.int32))
        is_outcome = isinstance(outcome, Outcome)
        if not is_outcome or jnp.shape(outcome.rewards) != jnp.shape(outcome.means):
            raise TypeError(
                "An environment must return an Outcome with a reward and a mean an arm."
            )
        rewards = jnp.asarray(outcome.rewards, jnp.float32)
        means = jnp.asarray(outcome.means, jnp.float32)
        return Round(means, lambda arms: rewards[jnp.arange(len(arms)), arms], outcome.context)
