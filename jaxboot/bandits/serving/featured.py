"""The kernels of a policy whose candidates each come with features."""

import jax.numpy as jnp
from jax import Array, lax

from jaxboot._core.execution.hardware import Hardware, by_platform, stored
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.tiles import map_tiles
from jaxboot._core.execution.wide import in_float64
from jaxboot._core.types import AnyArray, Count, PyTree
from jaxboot.bandits.policies import hybrid_model
from jaxboot.bandits.policies import totals as _totals
from jaxboot.bandits.policies.argument import Argument
from jaxboot.bandits.policies.model import LARGEST_VALUE
from jaxboot.bandits.serving.decisions import Offer, decide, tabulate
from jaxboot.bandits.serving.posterior import Fit, Server, exploration_threshold, ranked
from jaxboot.bandits.serving.requests import Request
from jaxboot.random import Noise, stream_of

Sums = tuple[AnyArray, AnyArray]  # the arms' own, and the shared ones


def traced_fit(argument: Argument, sums: Sums) -> Fit:
    @in_float64
    def fit(sums: tuple[Array, Array], argument: Argument) -> Fit:
        totals, shared = map(_totals.join, sums)
        threshold = exploration_threshold(argument.in_float64(), totals)
        return Fit(hybrid_model.fit(totals, shared), threshold, totals[:, 0] == 0)

    return fit(sums, argument)


def server_of(argument: Argument, stream: AnyArray, known: Fit | Sums) -> Server:
    return Server.of(
        argument, stream, known if isinstance(known, Fit) else traced_fit(argument, known)
    )


def _shared_normals(server: Server, width: int, count: int) -> tuple[Array, Array]:
    """An offset's noise goes by its place among the candidates, so all decisions can share it."""
    noise = Noise(server.stream, lax.iota(jnp.uint32, count))
    size = len(server.posterior.coefficients)
    return stored(
        lambda: (noise.normal((size, count))[None], noise.normal((width, count))[:, None])
    )


def answers(
    server: Server,
    request: Request,
    features: AnyArray,
    count: int,
    length: int,
    question: str,
    hardware: Hardware,
    first: Count = 0,
) -> PyTree:
    """Answer a ``question`` for each decision: "arms", "propensities" with them, or a "table".

    Arms alone come from a draw for each decision, which is numbered from ``first``.
    """
    width, is_fresh = features.shape[1], question == "arms"
    num_draws = 1 if is_fresh else server.policy.num_draws
    shared = None if is_fresh else _shared_normals(server, width, num_draws)

    def tile(decisions: Array) -> PyTree:
        offer, lanes = Offer.of(server, request, decisions), decisions + jnp.uint32(first)
        arms = jnp.broadcast_to(offer.arms, (width, len(decisions)))  # type: ignore[arg-type]
        own = jnp.asarray(features).at[decisions].get(mode="clip").swapaxes(0, 1)
        allowed = offer.allowed_in(len(decisions))
        is_sound = ((abs(own) <= LARGEST_VALUE).all(-1) | ~allowed).all(0, keepdims=True)  # type: ignore[operator]
        offer = offer._replace(allowed=allowed & is_sound)
        if shared is None:
            noise, size = Noise(server.stream, lanes), len(server.posterior.coefficients)
            normals = (
                noise.normal((size, len(lanes))).T[..., None],
                noise.normal(arms.shape)[..., None],
            )
        values = stored(lambda: server.posterior.values(arms, own, *(shared or normals)))
        ties = lax.broadcasted_iota(jnp.int32, (width, 1, 1), 0)  # the offsets' noise leaves none
        winners = ranked(values, lambda: ties, offer.allowed[..., None], length)  # type: ignore[index]
        chosen = (tabulate if question == "table" else decide)(offer, lanes, winners)
        return (chosen[0], None) if is_fresh else chosen

    a_decision = width * max(num_draws, features.shape[2])
    return map_tiles(tile, count, 2 * hardware.stored_tile // a_decision)


@kernel("count", "length", "question")
def ask(
    argument: Argument,
    key: Array,
    known: Fit | Sums,
    request: Request,
    features: AnyArray,
    count: int,
    length: int,
    question: str,
    first: Count = 0,
) -> PyTree:
    server = server_of(argument, stream_of(key), known)
    return by_platform(
        lambda on: answers(server, request, features, count, length, question, on, first)
    )


@kernel("count")
def draw_values(
    argument: Argument, key: Array, sums: Sums, features: AnyArray, count: int
) -> Array:
    """Return draws with axes (view, arm, draw), of arms with a row of features each."""
    server, arms = server_of(argument, stream_of(key), sums), lax.iota(jnp.int32, len(features))
    normals = _shared_normals(server, len(arms), count)
    values = server.posterior.values(arms[:, None], features[:, None], *normals)
    return server.posterior.level + values.swapaxes(0, 1)
