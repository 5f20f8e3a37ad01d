"""NumPyro models, sampled in their unconstrained space.

A *site* is NumPyro's record of one ``sample``, ``param`` or ``deterministic`` statement. NumPyro
maps most parameters from the reals to their support, and adds the Jacobian. Discrete and periodic
ones are instead mapped by the density's own ``Space``, and put into the model as fixed values. A
*row* is a flat vector of the sampler's coordinates.

``Model`` overrides the methods of ``Density``, through which the sampler sees any target. Its
``function`` is the user's model, bound to its data, and its ``layout`` says how a dict of
parameters is flattened into a row. A *draw* is a dict of constrained values, as the user sees them.
"""

import inspect
import sys
import threading
import warnings
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.programs import kernel
from jaxboot._core.functions.adapter import is_traceable
from jaxboot._core.functions.bound import Function, with_copied_constants
from jaxboot._core.functions.footprint import bounded_vmap
from jaxboot._core.functions.host import OnHost
from jaxboot._core.inputs.options import require
from jaxboot._core.tree import Layout, flatten, static
from jaxboot._core.types import (
    AnyArray,
    Data,
    PyTree,
    UserFunction,
    default_float,
    is_traced,
    namespace,
)
from jaxboot.mcmc.target.density import Density, read_arrays
from jaxboot.mcmc.target.space import Periodic, Space, bounded, coordinates_of_start, with_angles
from jaxboot.random import Key, as_key

Site = dict[str, Any]
Effect = tuple[str, tuple[str, ...]]  # a site's name, and its prior's shape parameters, such as df

# NumPyro keeps one stack of handlers for all threads.
HANDLERS = threading.RLock()
_NOT_A_MODEL = (
    "With no initial position, log_density must be a NumPyro model that takes args and samples "
    "at least one parameter. For a log density, pass initial."
)


class Model(Density):
    """The posterior density of a NumPyro model, whose position is a dict of its parameters."""

    discrete_sites: tuple[str, ...] = static(default=())
    periodic_sites: tuple[str, ...] = static(default=())
    constrained_sites: tuple[str, ...] = static(default=())  # which NumPyro maps from the reals
    simplex_sites: tuple[str, ...] = static(default=())
    observes: bool = True  # whether it has any observed site or factor
    size_of_sites: int = 0  # the count of numbers in the parameters and the deterministic sites
    has_host_form = False  # a model is never run in plain Python, should its trace be at fault

    @property
    def is_stretched(self) -> AnyArray:
        """For each coordinate, whether NumPyro maps it to a constrained support.

        Such a coordinate is a logarithm or a logit. Its exponential overflows early, so the check
        for runaway chains allows it less range. The search for modes tries negating it, which
        mirrors the parameter between two bounds.
        """
        zeros = self.layout.unflatten(np.zeros(self.layout.size))
        marks = {
            name: np.full(x.shape, name in self.constrained_sites) for name, x in zeros.items()
        }
        return flatten(marks, bool)

    @property
    def simplexes(self) -> tuple[bool, ...]:
        """For each parameter, in the layout's order, whether it is a simplex.

        The search for modes swaps a mixture's components, and must first turn a simplex's
        stick-breaking logits into shares.
        """
        return tuple(name in self.simplex_sites for name in self.layout.leaf_names("x"))

    def log_density(self, position: PyTree) -> Array:
        """Return the log joint density, with the Jacobian of the sites that NumPyro constrains."""
        from numpyro import handlers
        from numpyro.infer.util import potential_energy

        model, continuous = self._given_discrete(position)
        with HANDLERS, handlers.trace() as sites, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Out-of-support")
            value = -potential_energy(model, (), {}, continuous)
        # A support may depend on other parameters, as a binomial's does on its count.
        for name in self.discrete_sites:
            value = jnp.where(jnp.all(sites[name]["fn"].support(position[name])), value, -jnp.inf)
        return value

    def samples(self, rows: AnyArray) -> PyTree:
        """Turn draws with axes (chain, draw, coordinate) into the sites that the result reports."""
        return _constrained(self, rows)

    def position_at(self, row: AnyArray) -> PyTree:
        """Return the unconstrained parameters at one row, as JAX arrays.

        The check that the trace agrees with plain calls of the model passes it these.
        """
        return self.space.position(jnp.asarray(row))  # a model's sites are never NumPy's

    def size_of_a_draw(self) -> int:
        """Count a draw's numbers, with its deterministic sites, so that memory can be checked."""
        return self.size_of_sites

    def _given_discrete(self, position: PyTree) -> tuple[UserFunction, PyTree]:
        """Return the model with its discrete and periodic sites fixed, and the other sites' values.

        NumPyro maps only those others from the reals, so the log density and the draws both need
        this split. The seed serves a ``numpyro.param`` that draws its value, which then stays
        fixed.
        """
        from numpyro import handlers

        discrete = {name: position[name] for name in self.discrete_sites + self.periodic_sites}
        model = handlers.substitute(self.function, substitute_fn=_observed_number)
        model = handlers.substitute(handlers.seed(model, _fixed_key()), discrete)
        return model, {name: x for name, x in position.items() if name not in discrete}

    def _constrain(self, row: Array) -> PyTree:
        """Return the value of every parameter and deterministic site at one row of coordinates."""
        from numpyro.infer.util import constrain_fn

        def sites() -> PyTree:
            position = self.space.position(row)
            model, continuous = self._given_discrete(position)
            return position | constrain_fn(model, (), {}, continuous, return_deterministic=True)

        with HANDLERS:
            # Its NumPy constants are copied, since a run may trace it in both precisions.
            return with_copied_constants(sites)

    def sites_at(self, draw: dict[str, Array]) -> dict[str, Site]:
        """Run the fitted model at one draw of its parameters, and return all its sites.

        The export to ArviZ reads the observations and their likelihood from these, and a prediction
        reads the values of ``numpyro.param``.
        """
        from numpyro import handlers

        model = handlers.substitute(self._given_discrete(draw)[0], self._parameters(draw))
        with HANDLERS:
            return handlers.trace(model).get_trace()

    def centred_effects(self, samples: dict[str, Array]) -> list[Effect]:
        """List the real parameters whose prior has a scale that depends on other parameters.

        They make a funnel, so the advice for stuck chains names them. The dependence shows as a
        difference between the first and the last of the ``samples``, with axes (chain, draw).
        """
        first, last = (
            _scales(self, {name: np.asarray(draws)[end, end] for name, draws in samples.items()})
            for end in (0, -1)
        )
        return [effect for effect in first if not np.array_equal(first[effect], last[effect])]

    def _parameters(self, draw: dict[str, Array]) -> dict[str, Array]:
        """Return a draw without its deterministic sites.

        The model must compute those afresh, since a prediction may give it other data.
        """
        return {name: draw[name] for name in self.layout.unflatten(np.zeros(self.layout.size))}

    def as_fitted(self, function: UserFunction, num_args: int) -> UserFunction | None:
        """Return ``function`` with the keywords of the fit if it is this model, and otherwise None.

        Those that it binds itself, or that its ``num_args`` arguments fill, take precedence.
        ``Chains.predict`` tells by this whether to simulate from the model, or to call a plain
        function.
        """
        # A partial of a partial is flattened, so both then show their bare function and keywords.
        fitted = partial(self.function.unpack()[0])
        given = partial(function)
        if given.func != fitted.func:
            return None
        filled = list(inspect.signature(given.func).parameters)[: len(given.args) + num_args]
        kept = {name: value for name, value in fitted.keywords.items() if name not in filled}
        return partial(given.func, *given.args, **kept | given.keywords)

    def predictive(
        self, function: Function, keep: Collection[str], key: Array, draw: dict[str, Array]
    ) -> PyTree:
        """Simulate from the posterior predictive distribution, at one ``draw`` of the parameters.

        Return the new observations and the deterministic sites of the model ``function``. The
        observed sites that ``keep`` names stay at their given values, and are left out of the
        result.
        """
        from numpyro import handlers

        # The values of ``numpyro.param`` stay as they were in the fit.
        fixed = {n: x["value"] for n, x in self.sites_at(draw).items() if x["type"] == "param"}
        fixed |= self._parameters(draw)
        with HANDLERS:
            if keep:
                as_given = handlers.substitute(handlers.seed(function, key), fixed)
                sites = handlers.trace(as_given).get_trace()
                observed = {name: x["value"] for name, x in sites.items() if is_observation(x)}
                if unknown := set(keep) - observed.keys():
                    raise ValueError(
                        f"keep names {unknown.pop()!r}, but given these arguments it observes "
                        f"{', '.join(observed) or 'nothing'}."
                    )
                fixed |= {name: observed[name] for name in keep}
            model = handlers.substitute(handlers.seed(handlers.uncondition(function), key), fixed)
            sites = handlers.trace(model).get_trace()
        return {
            name: site["value"]
            for name, site in sites.items()
            if site["type"] in ("sample", "deterministic")
            and name not in fixed
            and jnp.size(site["value"])
        }


@kernel()
def _constrained(model: Model, rows: AnyArray) -> PyTree:
    """Return the sites' values at coordinates that have axes (chain, draw, coordinate).

    They have leading axes (chain, draw). The model runs on as many draws at once as memory allows.
    """
    draws = bounded_vmap(model._constrain, rows.reshape(-1, rows.shape[-1]))
    return jax.tree.map(lambda site: site.reshape(rows.shape[:2] + site.shape[1:]), draws)


def _observed_number(site: Site) -> Array | None:
    """Return a site's observed value as a JAX array if it is a plain number, and otherwise None.

    NumPyro compares a plain number with its support in NumPy, which a traced bound breaks.
    """
    is_plain = site["type"] == "sample" and isinstance(site["value"], int | float | np.generic)
    return jnp.asarray(site["value"]) if is_plain else None


@kernel()
def _scales(model: Model, draw: dict[str, Any]) -> dict[Effect, Array]:
    """Return the scale, at one ``draw``, of each prior that is a location-scale family.

    The model is traced, and so sees its arguments as it did when it was sampled.
    """
    from numpyro import distributions as dist

    scales = {}
    for name, site in model.sites_at(draw).items():
        if not _is_parameter(site):
            continue
        prior = site["fn"]
        while isinstance(prior, dist.ExpandedDistribution | dist.Independent):
            prior = prior.base_dist
        arguments = set(prior.arg_constraints)
        if prior.support is dist.constraints.real and arguments >= {"loc", "scale"}:
            scales[name, tuple(sorted(arguments - {"loc", "scale"}))] = prior.scale
    return scales


def _fixed_key() -> np.ndarray:
    """Return a constant key, for runs of a model that must give the same values every time."""
    return np.zeros(2, np.uint32)


def is_observation(site: Site) -> bool:
    """Tell whether a site holds data. A factor counts as observed too, but its value is empty.

    Only such sites are exported to ArviZ as data, or can be kept fixed in a prediction.
    """
    return site["type"] == "sample" and site["is_observed"] and np.size(site["value"]) > 0


def _is_parameter(site: Site) -> bool:
    """Tell whether a site is a latent variable, which the sampler must draw."""
    return site["type"] == "sample" and not site["is_observed"]


def is_model(function: UserFunction, args: tuple[Data, ...]) -> bool:
    """Tell whether a function is a model: called on ``args`` alone, it samples a parameter.

    A dict as the start may be meant for a model or for a log density, and this decides which.
    """
    if "numpyro" not in sys.modules or isinstance(function, OnHost):
        return False
    from numpyro import handlers

    with HANDLERS, handlers.trace() as sites:
        # The sites that it reaches count, whether or not it gets to the end.
        is_traceable(lambda: handlers.seed(function, 0)(*args))
    return any(map(_is_parameter, sites.values()))


def bind(model: UserFunction, args: tuple[Data, ...], traces: UserFunction) -> Function:
    """Bind a model to its arguments, as traced data if possible, so that new data compiles nothing.

    That is possible if ``traces``, called on the bound model, can be traced. Otherwise the
    arguments are ``frozen`` as constants, and the model gets them unchanged, as it does under NUTS.
    """
    # A model's integers are usually the sizes of plates, which cannot be traced.
    with suppress(TypeError, ValueError):  # arguments such as text make no arrays of numbers
        function = Function.of(model, *read_arrays("args", args, integers=False))
        with HANDLERS:
            if is_traceable(traces, function):
                return function
    return Function.of(model, *args).frozen()


def _sites(
    function: Function, start: dict[str, Array], key: AnyArray, from_prior: bool = False
) -> dict[str, Site]:
    """Trace the model at the ``start``.

    Other parameters are drawn if they are discrete or ``from_prior``, and else are 0 unconstrained.
    This one run shows the sites' shapes and supports, and completes a start that names only some.
    """
    from numpyro import handlers
    from numpyro.infer import init_to_feasible, init_to_sample

    def feasible(site: Site) -> Array | None:
        """Give a continuous parameter a value if it has none, and refuse a subsampled plate."""
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(f"Metropolis needs all the data, but {site['name']!r} subsamples it.")
        if _is_parameter(site) and site["value"] is None and not site["fn"].support.is_discrete:
            return (init_to_sample if from_prior else init_to_feasible)(site)
        return None

    def given(site: Site) -> Array | None:
        """Return the user's start for a parameter, in the site's type and shape, or None."""
        if not _is_parameter(site) or site["name"] not in start:
            return None
        value, shape = start[site["name"]], site["fn"].shape(site["kwargs"]["sample_shape"])
        value = value.astype(int if site["fn"].support.is_discrete else float)
        # A start with too many axes is left as it is, for ``starts_of`` to refuse.
        return value if value.ndim > len(shape) else jnp.broadcast_to(value, shape)

    model = handlers.substitute(handlers.seed(function, key), substitute_fn=given)
    with HANDLERS:
        return handlers.trace(handlers.substitute(model, substitute_fn=feasible)).get_trace()


def _unconstrained(sites: dict[str, Site], periodic: Collection[str] = ()) -> dict[str, Array]:
    """Return each parameter's value mapped to the reals, unless it is discrete or periodic.

    The shapes of these make the layout of a row, and their values make a chain's start.
    """
    from numpyro.distributions import biject_to

    return {
        name: x["value"]
        if x["fn"].support.is_discrete or name in periodic
        else biject_to(x["fn"].support).inv(x["value"])
        for name, x in sites.items()
        if _is_parameter(x)
    }


def _support_of(site: Site) -> Any:
    """Return the support of a site's entries, without any wrapper that makes them one event.

    The bounds, and the kind of constraint, can be read only from what is inside that wrapper.
    """
    return getattr(site["fn"].support, "base_constraint", site["fn"].support)


def _bounds(name: str, site: Site) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bound of each entry of a site, or infinity where one is traced.

    The ``Space`` needs them for a discrete or periodic site. A bound is traced if it depends on the
    data or on another parameter, and so is not known here.
    """
    from numpyro.distributions import constraints

    support = _support_of(site)
    if support.event_dim and support.is_discrete:
        raise ValueError(
            f"The parameter {name!r} is a vector of counts with a fixed total, which no move here "
            "can keep. Sample its entries one by one, or if it is data, pass it in args."
        )
    ends = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
    low, high = (0, 1) if isinstance(support, type(constraints.boolean)) else ends
    zeros = np.zeros(np.shape(site["value"]))
    return (
        zeros + (-np.inf if is_traced(low) else np.asarray(low)),
        zeros + (np.inf if is_traced(high) else np.asarray(high)),
    )


def _described(function: Function, sites: dict[str, Site], periodic: Periodic) -> Model:
    """Build the ``Model`` from the ``sites`` of one run of it.

    It sorts the parameters into discrete, periodic, constrained and simplex ones, which the
    proposals and the search for modes treat differently.
    """
    from numpyro.distributions import constraints

    values = _unconstrained(sites)
    layout = Layout.of(values)
    if layout.size == 0:
        raise TypeError(_NOT_A_MODEL)
    names = sorted(values)  # the order in which JAX flattens a dict
    supports = {name: _support_of(sites[name]) for name in names}
    asked = _named_as_periodic(periodic, names)
    discrete = tuple(name for name in names if supports[name].is_discrete)
    angles = tuple(
        name for name in names if name in asked or supports[name] is constraints.circular
    )

    # The space bounds only the discrete and periodic sites. NumPyro constrains the others.
    direct = discrete + angles
    space = Space(layout)
    if direct:
        low = {name: np.full(np.shape(value), -np.inf) for name, value in values.items()}
        high = {name: np.full(np.shape(value), np.inf) for name, value in values.items()}
        for name in direct:
            low[name], high[name] = _bounds(name, sites[name])
        # A space marks each array as whole, "i", or real, "f".
        kinds = "".join("i" if name in discrete else "f" for name in names)
        space = bounded(layout, kinds, flatten(low, float), flatten(high, float))
    derived = [site["value"] for site in sites.values() if site["type"] == "deterministic"]
    return Model(
        function,
        with_angles(space, angles, None),
        discrete_sites=discrete,
        periodic_sites=angles,
        constrained_sites=tuple(
            x for x in names if x not in direct and supports[x] is not constraints.real
        ),
        simplex_sites=tuple(x for x in names if sites[x]["fn"].support is constraints.simplex),
        observes=any(site["type"] == "sample" and site["is_observed"] for site in sites.values()),
        size_of_sites=layout.size + Layout.of(derived).size,
    )


def _named_as_periodic(periodic: Periodic, names: list[str]) -> set[Any]:
    """Return the parameters that the option ``periodic`` names, or refuse an unknown name."""
    if periodic is True:
        return set(names)
    asked = {periodic} if isinstance(periodic, str) else set(periodic or ())  # type: ignore[arg-type]
    if unknown := asked - set(names):
        raise ValueError(
            f"periodic names {unknown.pop()!r}, but the model's parameters are {', '.join(names)}."
        )
    return asked


def read_model(model: UserFunction, args: tuple[Data, ...], periodic: Periodic) -> Model:
    """Find a model's parameters, with their shapes and supports, by tracing it abstractly.

    A new run and a resumed one both get their ``Model`` so, with no arithmetic on the data.
    """

    def position(function: Function) -> dict[str, Array]:
        return _unconstrained(_sites(function, {}, _fixed_key()))

    function = bind(model, args, position)
    found = []  # eval_shape would turn the arrays of a returned model into shapes

    def describe() -> None:
        try:
            sites = _sites(function, {}, _fixed_key())
        except TypeError as error:
            raise TypeError(f"{_NOT_A_MODEL} Calling it gave: {error}") from error
        found.append(_described(function, sites, periodic))

    jax.eval_shape(describe)
    return found[0]


def starts_of(model: Model, start: PyTree, leading: int, chains: int, key: Key) -> AnyArray:
    """Return a row of coordinates for each chain, from constrained values of some of the sites.

    ``leading`` is 1 if ``start`` has a first axis of chains. Otherwise every second chain starts
    from a draw of the prior. So a start adds to the search for modes, and never narrows it.
    """
    start = start or {}
    names = model.layout.unflatten(np.zeros(model.layout.size))
    if unknown := start.keys() - names.keys():
        raise ValueError(
            f"initial names {unknown.pop()!r}, but the model's parameters are {', '.join(names)}."
        )

    def row(start: dict[str, Array], key: Array) -> tuple[Array, Array, dict[str, Array]]:
        """Return a chain's given start, its prior draw, and which entries are in support."""
        function = model.with_dtype(default_float()).function
        sites = _sites(function, start, key)
        inside = {name: sites[name]["fn"].support(start[name]).all() for name in start}
        values = _unconstrained(sites, model.periodic_sites)
        if Layout.of(values) != model.layout:
            raise ValueError("An entry of initial has more axes than its parameter.")
        drawn = values
        if not leading:
            drawn = _unconstrained(_sites(function, {}, key, from_prior=True), model.periodic_sites)
        return flatten(values, default_float()), flatten(drawn, default_float()), inside

    def rows(start: dict[str, Array], key: Array) -> tuple[Array, Array, dict[str, Array]]:
        each = partial(jax.vmap(row, (0 if leading else None, 0)), start)
        return with_copied_constants(lambda: each(jax.random.split(key, chains)))

    values, drawn, inside = jax.jit(rows)(start, as_key(key))
    for name, valid in inside.items():
        require(valid.all(), f"The start of {name!r} is outside its support.")
    values, drawn = (x if is_traced(x) else np.asarray(x, float) for x in (values, drawn))
    xp = namespace(values, drawn)
    is_drawn = (np.arange(chains) % 2 == 1) & xp.isfinite(drawn).all(1)
    # A start on the edge of its support moves inside.
    values = xp.nan_to_num(xp.where(is_drawn[:, None], drawn, values), posinf=0, neginf=0)
    return coordinates_of_start(model.space, values)
