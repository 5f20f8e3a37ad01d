"""Thompson sampling with one linear model of the features for all arms, and an offset for each.

This is the hybrid model of Li, Chu, Langford and Schapire (2010). ``hybrid_model.py`` fits it, and
``serving/featured.py`` decides from the fit. Here the features are read, and feedback is summed: a
*row* is (1, features, reward), each arm keeps the sum of its rows, and the *shared* sums hold the
outer products of all rows.

An *offer* is the candidates of a batch of decisions, with their features and any mask. Its
``Request`` holds the candidates, as arms' numbers, and the mask. Offers are padded with *spare*
candidates, numbered -1, and spare decisions to a few standard sizes, so that few programs compile.
A *slate* is a decision that shows several arms, each in its own *place*. A *propensity* is the
chance with which an arm was chosen.

Outside ``jit`` on a CPU, serving is *eager*: the fit is kept with the state and used again.
Otherwise one compiled *kernel* fits and decides. The methods from ``_read_contexts`` on override
hooks of the base class, which calls features *contexts*.
"""

from collections.abc import Hashable
from dataclasses import field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxboot._core.execution.capacity import padded
from jaxboot._core.execution.hardware import matmul
from jaxboot._core.execution.placement import colocated
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.grouping import group_sums
from jaxboot._core.inputs.alignment import is_unlabelled, places_of
from jaxboot._core.inputs.columns import is_pandas
from jaxboot._core.inputs.options import check_range, check_size, whole_number
from jaxboot._core.types import (
    AnyArray,
    Count,
    Data,
    Flag,
    OptionalArray,
    PyTree,
    is_traced,
    namespace,
)
from jaxboot.bandits.policies.inputs import feature_names, read_contexts, read_groups
from jaxboot.bandits.policies.model import LARGEST_VALUE, exploration_for_learnt_noise
from jaxboot.bandits.policies.names import entries_of
from jaxboot.bandits.policies.policy import Policy, index_and_deliver, index_on_host
from jaxboot.bandits.policies.state import State
from jaxboot.bandits.serving import eager, featured, requests
from jaxboot.bandits.serving.chosen import Decision
from jaxboot.bandits.serving.requests import Request
from jaxboot.random import Key, as_argument

_DECISIONS_A_BLOCK = 128  # an eager call answers at most so many decisions with one compiled call


class Hybrid(Policy):
    """Thompson sampling where each candidate has features, such as those of a user and an item.

    One Bayesian linear model of the features serves all arms, so a new item starts from what its
    features predict. Each arm also has an offset, whose prior is learnt from all arms. The model
    has its own intercept, and features may have any units.

    Args:
        num_arms: A count, or the arms' names.
        num_features: How many features a candidate has.

    >>> policy = jb.bandits.Hybrid(["old", "older", "new", "newer"], num_features=1)
    >>> match = np.tile([[0], [1]], (200, 1))
    >>> state = policy.update(policy.init(), ["old", "old", "older", "older"] * 100, match[:, 0],
    ...                       features=match)
    >>> policy.choose(0, state, candidates=["new", "newer"], features=[[0], [1]]).name
    'newer'
    """

    num_features: int
    num_draws: int = field(default=256, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("num_features", whole_number("num_features", self.num_features))

    @entry_point
    def choose(  # type: ignore[override]
        self,
        key: Key,
        state: State,
        num_decisions: int | None = None,
        *,
        features: Data,
        slate_size: int | None = None,
        candidates: Data = None,
        mask: Data = None,
        propensities: bool = True,
    ) -> Decision:
        """Choose as any policy does, given the features of what is on offer.

        Args:
            features: Shaped (decisions, candidates, features), or with no first axis if they are
                the same for all. With no ``candidates``, every arm is one.
        """
        question = "propensities" if propensities else "arms"
        offer = features, candidates, mask
        chosen, rows, _ = self._ask(key, state, offer, num_decisions, slate_size, question)
        places = 0 if slate_size is None else slice(None)
        return Decision.among(
            self._names, jax.tree.map(partial(index_on_host, (rows, places)), chosen)
        )

    @entry_point
    def probabilities(  # type: ignore[override]
        self,
        key: Key,
        state: State,
        *,
        features: Data,
        slate_size: int | None = None,
        candidates: Data = None,
        mask: Data = None,
    ) -> Array:
        """Each candidate's propensity, as ``choose`` would log it with the same key."""
        offer = features, candidates, mask
        table, rows, width = self._ask(key, state, offer, None, slate_size, "table")
        places = 0 if slate_size is None else slice(None)
        return index_on_host((rows, slice(width), places), table)

    def update(  # type: ignore[override]
        self, state: State, arms: Data, rewards: Data, *, features: Data, **options: Data
    ) -> State:
        """Learn as any policy does, given the features of what was shown.

        Args:
            features: Shaped (decisions, features), or for slates (decisions, places, features).
        """
        _check_same_order(arms, features)
        return super().update(state, arms, rewards, contexts=features, **options)

    def _ask(
        self,
        key: Key,
        state: State,
        offer: tuple[Data, Data, Data],
        num_decisions: int | None,
        slate_size: int | None,
        question: str,
    ) -> tuple[PyTree, int | slice, int]:
        """Answer a question about an offer, which is the user's (features, candidates, mask).

        ``question`` is "arms", "propensities" for the arms along with those, or "table" for every
        candidate's propensity.

        ``choose`` and ``probabilities`` both come here, so that with one key they agree.

        Returns:
            The answer, which is still padded; the index on its first axis of the decisions that
            were asked for; and the number of real candidates.
        """
        self._check(state)
        num_places = 1
        if slate_size is not None:
            num_places = whole_number("slate_size", slate_size, most=self.num_arms)
        request, features = self._read_offer(state, *offer)
        # A request counts its decisions from its contexts, for which one feature can stand in.
        first_feature = features[..., 0]
        count = request._replace(contexts=first_feature).num_decisions(num_decisions, slate_size)
        width = first_feature.shape[-1]
        size = count or 1
        check_size("The draws behind propensities", width * self.num_draws, 2**29, "Offer fewer.")
        num_spare = request.with_spare_candidates().width(self.num_arms) - width
        features = features.reshape(-1, *features.shape[-2:])
        is_common = len(features) == 1  # whether all decisions have the same features
        asked: int | slice = 0 if count is None else slice(count)

        # Both ways gather the policy in its compiled form, the key, and the fit or the sums.
        if eager.applies(self, key, state._totals, request, features):
            argument, key, fitted, request = self._for_eager_serving(key, state, request)

            def answer_block(block: Request, size: int, first: Count) -> PyTree:
                """Answer the ``size`` decisions that start at number ``first``."""
                table = features if is_common else features[first : first + size]
                # The spare candidates get features of 0.
                table = np.asarray(requests.widened(table, num_spare, 0, axis=1))
                if not is_common:
                    table = padded(table, size, 0)
                return featured.ask(
                    argument,
                    as_argument(key),
                    fitted,
                    block,
                    table,
                    size,
                    num_places,
                    question,
                    first,
                )

            # Blocks of one size compile once for any batch, and their answers are joined.
            answer = eager.in_blocks(answer_block, request, size, _DECISIONS_A_BLOCK)
            # The answer is NumPy's, and goes to the device of the inputs.
            return index_and_deliver(answer, ..., state._totals, key), asked, width

        if not is_traced(key, state, request, features):
            size = requests.padded_size(size)
            request = request.with_rows(size)
            if len(features) > 1:
                features = padded(features, size, 0)
        argument, key, parts, request = self._for_a_kernel(key, state, request)
        features = requests.widened(features, num_spare, 0, axis=1)
        # `jit` refuses a mix of devices.
        sums, features = colocated(((parts, state._shared), features))
        answer = featured.ask(argument, key, sums, request, features, size, num_places, question)
        return answer, asked, width

    def _read_offer(
        self, state: State, features: Data, candidates: Data, mask: Data
    ) -> tuple[Request, AnyArray]:
        """Check an offer, and return its request and its features in float32.

        Decisions and a summary's draws both score the candidates from these. The features have axes
        (candidate, feature), after one for the decisions if theirs differ.
        """
        request = requests.read(self, state, None, mask, candidates, None, takes_contexts=False)
        if request.candidates is None:
            request = request._replace(candidates=np.arange(self.num_arms, dtype=np.int32))
        table = self._read_contexts(self._in_order(features, request.candidates), state)
        width = request.width(self.num_arms)
        if table.ndim < 2 or table.shape[-2] != width:
            raise ValueError(
                f"features needs a row for each of {width:,} candidates, not shape {table.shape}."
            )
        # This raises if the features, candidates and mask differ in their number of decisions.
        request._replace(contexts=table[..., 0]).num_decisions(None, None)
        # A place that is only padding may hold anything.
        is_offered = request.candidates >= 0
        may_have_padding = is_traced(is_offered) or not is_offered.all()
        if may_have_padding and is_offered.ndim < table.ndim:
            table = namespace(table, request).where(is_offered[..., None], table, 0)
        check_range("features", table, -LARGEST_VALUE, LARGEST_VALUE)
        return request, table.astype(np.float32)

    def _in_order(self, features: Data, candidates: AnyArray) -> Data:
        """Put the rows of data frames that are labelled by arm in their candidates' order.

        Features are matched to candidates by position, so a frame in another order would silently
        give an arm the features of another. Features with no such labels are returned as they are.
        """
        if _is_list_of_tables(features):
            if candidates.ndim == 2 and len(candidates) != len(features):
                return features  # whose shape is refused by the caller
            offers = candidates if candidates.ndim == 2 else [candidates] * len(features)
            return list(map(self._in_order, features, offers))
        labels = _row_labels(features)
        if labels is None:
            return features
        live = range(self.num_arms) if self._names is None else self._names.places
        is_one_list = not is_traced(candidates) and candidates.ndim == 1
        if is_one_list and len(labels) <= len(candidates):
            # The frame may have rows for retired arms too, but for no live arm that is not offered.
            is_offered = np.asarray(candidates) >= 0  # false for padding, and for a retired arm
            names = range(self.num_arms) if self._names is None else self._names.all
            offered = [names[arm] for arm in candidates[is_offered].tolist()]
            places = places_of(labels, offered)
            if places and sum(label in live for label in labels) == len(offered):
                rows = np.zeros(len(candidates), int)  # a place with no arm may take any row
                rows[is_offered] = places
                return features.iloc[rows]
        # A slice of a longer frame keeps a range of its row numbers, which need not be arms.
        may_be_row_numbers = self._names is None or is_unlabelled(features.T)
        if not may_be_row_numbers and all(label in live for label in labels):
            raise ValueError(
                "features is labelled by arm, so it needs the same arms as one list of candidates."
            )
        return features

    def _read_contexts(self, contexts: Data, state: State) -> AnyArray:
        """Return features as one array. A list of tables is padded with zeros and stacked.

        Offers are read through this, and so is an update. Named columns are put in the order in
        which the state learnt them.
        """
        if not _is_list_of_tables(contexts):
            return read_contexts(contexts, self.num_features, state.feature_names, "features", 3)
        # Tables may differ in length, as lists of candidates may.
        names = state.feature_names or feature_names(contexts)
        tables = [read_contexts(one, self.num_features, names, "features", 2) for one in contexts]
        width = max(map(len, tables))
        return namespace(tables).stack([padded(table, width, 0) for table in tables])

    def _draw_values(self, key: Key, state: State, context: Data, group: Data, count: int) -> Array:
        """Draw ``count`` values of every arm, where ``context`` has a row of features for each.

        The summary and the expected loss are estimated from these, which have axes (1, arm, draw).
        The first axis is of posteriors, of which other policies may have two.
        """
        self._check(state)
        # This refuses any group, since a policy with features has none.
        read_groups(self, group)
        if context is None or np.ndim(context) != 2:
            raise TypeError(
                "Hybrid compares its arms at a context with a row of features for each."
            )
        request, features = self._read_offer(state, context, None, None)
        argument, key, parts, _ = self._for_a_kernel(key, state, request)
        return featured.draw_values(argument, key, (parts, state._shared), features, count)

    def settings(self) -> dict[str, object]:
        """Return what a state must match to be used here: the number of features in its rows."""
        return {"num_features": self.num_features}

    @property
    def num_sums(self) -> int:
        """The length of a row: a 1 for the count, the features, and the reward.

        Each arm keeps that many sums in the state.
        """
        return self.num_features + 2

    @property
    def _num_shared_sums(self) -> int:
        """The entries of a row's outer product, and one more for the absolute reward.

        The state keeps that many sums that belong to no arm, which ``_shared_sums`` fills.
        """
        return self.num_sums**2 + 1

    @property
    def context_size(self) -> int:
        """The number of features, by which the base class knows to expect them in an update."""
        return self.num_features

    def sums(
        self, cells: Any, rewards: AnyArray, contexts: AnyArray, frequencies: OptionalArray
    ) -> AnyArray:
        """Return each arm's sum of rows. ``cells`` holds arms, or ``num_arms`` to skip a row.

        An update adds these to the state's totals, with axes (arm, entry of a row), from which the
        arms' offsets are fitted. ``frequencies`` says how many times each row counts.
        """
        rows = _rows(rewards, contexts)
        rows = rows if frequencies is None else rows * frequencies[:, None]
        return group_sums(rows, cells, self.num_arms + 1)[:-1]

    def _shared_sums(
        self, rewards: AnyArray, contexts: AnyArray, frequencies: AnyArray
    ) -> AnyArray:
        """Return the flattened sum of the rows' outer products, and then that of ``|reward|``.

        An update adds these to the shared sums. The products give the regression that all arms
        share, and the absolute rewards a first guess at how much arms differ.
        """
        xp = namespace(rewards)
        rows = _rows(rewards, contexts)
        product = np.matmul if xp is np else matmul
        products = product(rows.T, rows * frequencies[:, None])
        return xp.append(products.ravel(), (frequencies * xp.abs(rewards)).sum())

    def _knows_scale(self, totals: AnyArray, shared: OptionalArray) -> Flag:
        """Tell whether some reward has been other than 0, by the shared sum of absolute rewards.

        Until then nothing says how large a reward may be, so a summary gives no means and the
        expected loss, on which a test may stop, is infinite.
        """
        return shared[-1] > 0  # type: ignore[index]

    def least_exploration(self, totals: Array) -> Array:
        """Return the share of decisions to spread evenly, which falls as 1 / sqrt(rewards).

        The regression's residual variance is learnt from the rewards so far, so the draws alone may
        never try an arm enough to find a rare large reward.
        """
        return exploration_for_learnt_noise(totals)


def _rows(rewards: AnyArray, features: AnyArray) -> AnyArray:
    """Return the matrix whose rows are (1, features, reward).

    The arms' sums and the shared ones are both made from it, so that their columns agree.
    """
    xp = namespace(rewards)
    return xp.column_stack([xp.ones_like(rewards), features, rewards])


def _is_list_of_tables(features: Data) -> bool:
    """Tell whether these are a (candidate, feature) table for each decision, in a list.

    Such tables may differ in their lengths and labels, so each must be read on its own.
    """
    return isinstance(features, list | tuple) and len(features) > 0 and np.ndim(features[0]) == 2


def _row_labels(features: Data) -> list[Hashable] | None:
    """Return the index of a pandas frame, or None if there is none but the default 0, 1, 2..."""
    if not is_pandas(features) or features.ndim != 2:
        return None
    labels = list(features.index)
    is_default = is_unlabelled(features.T) and labels == list(range(len(labels)))
    return None if is_default else labels


def _check_same_order(arms: Data, features: Data) -> None:
    """Refuse an update's features if they are labelled by its arms, but in another order.

    Rows are paired by position, so each arm would learn from the features of another. An index that
    ``arms`` shares is that of a log's rows, and is not read as arms.
    """
    labels = _row_labels(features)
    if labels is None or is_traced(arms) or np.shape(arms) != (len(labels),):
        return
    if is_pandas(arms) and arms.index.equals(features.index):
        return
    shown = entries_of(arms).tolist()
    if shown != labels and set(shown) == set(labels):
        raise ValueError(
            "features is labelled by these arms, but in another order. To pair the rows by label, "
            "pass features.loc[arms]; to pair them by position, pass .to_numpy()."
        )
