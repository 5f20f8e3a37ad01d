"""The kernels of ``Hybrid``, the policy whose candidates each come with features.

A candidate's value is a linear function of its features, with coefficients that all arms share,
plus an offset of its arm's own. A posterior draw therefore takes a standard normal for each
coefficient, and one for each candidate.

A *propensity* is the probability with which an arm is chosen. To know it exactly, a batch makes
some *shared* draws and each decision takes one at random, so an arm's chance is the share of them
that it wins. A small share of the decisions *explore* instead, and choose evenly.

A *place* is an index into a decision's candidates. A *slate* is the ordered arms that it chooses,
and a *position* is an index into that. A *kernel* is a jitted function, which takes the policy as a
``PolicyArgument``. A ``PosteriorSampler`` is a fitted policy with one batch's *stream*, the words
of its random key. ``Noise(stream, lanes)`` gives new random numbers at each call, with a last axis
of *lanes*, which are numbered draws or decisions.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxboot._core.execution.hardware import Hardware, by_platform, stored
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.tiles import map_tiles
from jaxboot._core.execution.wide import in_float64
from jaxboot._core.types import AnyArray, Count, PyTree
from jaxboot.bandits.policies import hybrid_model
from jaxboot.bandits.policies import totals as _totals
from jaxboot.bandits.policies.argument import PolicyArgument
from jaxboot.bandits.policies.model import LARGEST_VALUE
from jaxboot.bandits.serving.decisions import Offer, decide, tabulate_propensities
from jaxboot.bandits.serving.posterior import (
    PosteriorFit,
    PosteriorSampler,
    exploration_threshold,
    rank_allowed,
)
from jaxboot.bandits.serving.requests import Request
from jaxboot.random import Noise, stream_of

Sums = tuple[AnyArray, AnyArray]  # the arms' own, and the shared ones


def traced_fit(argument: PolicyArgument, sums: Sums) -> PosteriorFit:
    """Fit the posterior to the stored sums, in float64 inside a trace.

    This is ``Hybrid``'s own fit, since it needs the sums that belong to no arm too. Each sum is
    stored as two float32 parts along a first axis, which ``join_totals`` adds. An arm's first sum
    is its count. Besides the posterior, the result holds the threshold at or below which a
    decision's random word makes it explore, and which arms have no data.
    """

    @in_float64
    def fit(sums: tuple[Array, Array], argument: PolicyArgument) -> PosteriorFit:
        totals, shared = map(_totals.join_totals, sums)
        threshold = exploration_threshold(argument.in_float64(), totals)
        return PosteriorFit(hybrid_model.fit(totals, shared), threshold, totals[:, 0] == 0)

    return fit(sums, argument)


def sampler_of(
    argument: PolicyArgument, stream: AnyArray, known: PosteriorFit | Sums
) -> PosteriorSampler:
    """Make a sampler from a state's sums, or from a fit that was made of them before.

    Outside ``jit`` a policy keeps the fit between calls, while a trace or a simulation has only the
    sums.
    """
    fitted = known if isinstance(known, PosteriorFit) else traced_fit(argument, known)
    return PosteriorSampler.of(argument, stream, fitted)


def _shared_normals(sampler: PosteriorSampler, width: int, count: int) -> tuple[Array, Array]:
    """Return the standard normals of ``count`` posterior draws that all decisions share.

    The coefficients' have axes (1, coefficient, draw), and the offsets' have (place, 1, draw). An
    offset's noise goes by its place among the ``width`` candidates, and not by its arm, so that
    decisions with different candidates can share it.
    """
    noise = Noise(sampler.stream, lax.iota(jnp.uint32, count))
    size = len(sampler.posterior.coefficients)
    # ``stored`` makes XLA write the normals to memory, and not draw them again for each use.
    return stored(
        lambda: (noise.normal((size, count))[None], noise.normal((width, count))[:, None])
    )


def _fresh_normals(sampler: PosteriorSampler, width: int, lanes: Array) -> tuple[Array, Array]:
    """Return the standard normals of one posterior draw for each decision that ``lanes`` numbers.

    The coefficients' have axes (decision, coefficient, 1), and the offsets' (place, decision, 1).
    These serve when no propensity is wanted, which takes one draw a decision and not hundreds.
    """
    noise = Noise(sampler.stream, lanes)
    of_coefficients = noise.normal((len(sampler.posterior.coefficients), len(lanes))).T[..., None]
    of_offsets = noise.normal((width, len(lanes)))[..., None]
    return of_coefficients, of_offsets


def answers(
    sampler: PosteriorSampler,
    request: Request,
    features: AnyArray,
    count: int,
    length: int,
    question: str,
    hardware: Hardware,
    first: Count = 0,
) -> PyTree:
    """Answer a ``question`` for each of ``count`` decisions, whose slates have this ``length``.

    - "arms" gives the chosen arms and None, from a posterior draw for each decision.
    - "propensities" gives the chosen arms and their propensities, from draws that all share.
    - "table" gives every candidate's propensity, with axes (decision, place, position).

    ``features`` has axes (decision, place, feature), and chosen arms have (decision, position). The
    decisions' random numbers are counted from ``first``. ``Hybrid``'s ``choose`` and
    ``probabilities`` both come here, as does the simulator.
    """
    width = features.shape[1]
    is_fresh = question == "arms"
    num_draws = 1 if is_fresh else sampler.policy.num_draws
    shared = None if is_fresh else _shared_normals(sampler, width, num_draws)

    def tile(decisions: Array) -> PyTree:
        """Answer the question for the decisions with these row numbers.

        Their ``Offer`` holds the candidates and which are allowed, with axes (place, decision). The
        winners have axes (position, decision, draw). ``decide`` gives each decision those of one
        draw, unless it explores, and ``tabulate_propensities`` counts each place's share of the
        wins.
        """
        offer = Offer.of(sampler, request, decisions)
        lanes = decisions + jnp.uint32(first)
        arms = jnp.broadcast_to(offer.arms, (width, len(decisions)))  # type: ignore[arg-type]
        own = jnp.asarray(features).at[decisions].get(mode="clip").swapaxes(0, 1)
        allowed = offer.allowed_in(len(decisions))
        # A trace cannot refuse a NaN or huge feature, so a decision that has one is allowed no arm.
        is_sound = ((abs(own) <= LARGEST_VALUE).all(-1) | ~allowed).all(0, keepdims=True)  # type: ignore[operator]
        offer = offer._replace(allowed=allowed & is_sound)
        normals = _fresh_normals(sampler, width, lanes) if shared is None else shared
        # The values have axes (place, decision, draw), and are ranked along the first.
        values = stored(lambda: sampler.posterior.values(arms, own, *normals))
        # The offsets' noise leaves no ties to settle.
        winners = rank_allowed(values, None, offer.allowed[..., None], length)  # type: ignore[index]
        if question == "table":
            return tabulate_propensities(offer, lanes, winners)
        chosen, propensities = decide(offer, lanes, winners)
        return chosen, None if is_fresh else propensities

    # Decisions are answered in tiles, whose draws stay in a CPU's cache.
    values_a_decision = width * max(num_draws, features.shape[2])
    return map_tiles(tile, count, hardware.ranked_tile // values_a_decision)


@kernel("count", "length", "question")
def ask(
    argument: PolicyArgument,
    key: Array,
    known: PosteriorFit | Sums,
    request: Request,
    features: AnyArray,
    count: int,
    length: int,
    question: str,
    first: Count = 0,
) -> PyTree:
    """Run ``answers`` as one compiled program, from a key and from a state's sums or their fit.

    This is what ``Hybrid`` calls to choose, or to give probabilities. ``by_platform`` supplies the
    tuning of whichever device it is compiled for.
    """
    sampler = sampler_of(argument, stream_of(key), known)
    return by_platform(
        lambda on: answers(sampler, request, features, count, length, question, on, first)
    )


@kernel("count")
def draw_values(
    argument: PolicyArgument, key: Array, sums: Sums, features: AnyArray, count: int
) -> Array:
    """Return ``count`` posterior draws of the value of each arm, given a row of features for each.

    The axes are (1, arm, draw). Other policies may have a second posterior along the first. A
    summary of the arms, and their expected loss, are computed from these.
    """
    sampler = sampler_of(argument, stream_of(key), sums)
    arms = lax.iota(jnp.int32, len(features))
    normals = _shared_normals(sampler, len(arms), count)
    values = sampler.posterior.values(arms[:, None], features[:, None], *normals)
    return sampler.posterior.level + values.swapaxes(0, 1)  # ``level`` is the mean reward
