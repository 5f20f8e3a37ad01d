"""NumPyro models, sampled in their unconstrained space."""

import inspect
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.footprint import bounded_vmap
from jaxboot._core.functions import Function, isolated
from jaxboot._core.trees import Layout
from jaxboot._core.types import AnyArray, PyTree, UserFunction
from jaxboot.mcmc._target import Density

# NumPyro keeps one stack of handlers for all threads.
_HANDLERS = threading.RLock()
_NOT_A_MODEL = (
    "With no initial position, log_density must be a NumPyro model that takes args and samples "
    "at least one parameter. For a log density, pass initial."
)


class Model(Density):
    starts_where_asked = (
        False  # the start is our guess and not the user's, so any finite one will do
    )
    observes: bool = True
    size_of_sites: int = 0  # of the parameters and the deterministic sites

    def log_density(self, position: PyTree) -> Array:
        from numpyro.infer.util import potential_energy

        with _HANDLERS:
            return -potential_energy(self.function, (), {}, position)

    @jax.jit
    def samples(self, rows: Array) -> PyTree:
        draws = bounded_vmap(self._constrain, rows.reshape(-1, rows.shape[-1]))
        return jax.tree.map(lambda site: site.reshape(rows.shape[:2] + site.shape[1:]), draws)

    def position_at(self, row: AnyArray) -> PyTree:
        return self.layout.unflatten(jnp.asarray(row))  # a model's sites are never NumPy's

    def size_of_a_draw(self) -> int:
        return self.size_of_sites

    def _constrain(self, row: Array) -> PyTree:
        from numpyro.infer.util import constrain_fn

        position = self.layout.unflatten(row)
        with _HANDLERS:
            return isolated(
                lambda: constrain_fn(self.function, (), {}, position, return_deterministic=True)
            )

    def as_fitted(self, function: UserFunction, num_args: int) -> UserFunction | None:
        """``function`` with the keywords of the fit, if it is this model, and otherwise None.

        Those that it binds itself, or that its ``num_args`` arguments fill, take precedence.
        """
        fitted, given = partial(self.function.unpack()[0]), partial(function)
        if given.func != fitted.func:
            return None
        filled = list(inspect.signature(given.func).parameters)[: len(given.args) + num_args]
        kept = {name: value for name, value in fitted.keywords.items() if name not in filled}
        return partial(given.func, *given.args, **kept | given.keywords)

    def predictive(self, function: Function, key: Array, draw: dict[str, Array]) -> PyTree:
        """Observations drawn afresh, and deterministic sites, at one draw of the parameters."""
        from numpyro import handlers

        parameters = {
            name: draw[name] for name in self.layout.unflatten(np.zeros(self.layout.size))
        }
        model = handlers.substitute(handlers.seed(handlers.uncondition(function), key), parameters)
        with _HANDLERS:
            sites = handlers.trace(model).get_trace()
        return {
            name: site["value"]
            for name, site in sites.items()
            if site["type"] in ("sample", "deterministic")
            and name not in parameters
            and jnp.size(site["value"])  # a factor's is empty
        }


def read_model(function: Function) -> Model:
    from numpyro import handlers
    from numpyro.distributions import biject_to
    from numpyro.infer import init_to_feasible

    observed, sizes = [], []

    def unconstrained_zeros() -> dict[str, Array]:
        feasible = handlers.substitute(handlers.seed(function, 0), substitute_fn=init_to_feasible)
        try:
            with _HANDLERS:
                sites = handlers.trace(feasible).get_trace()
        except TypeError as error:
            raise TypeError(f"{_NOT_A_MODEL} Calling it gave: {error}") from error
        zeros = {}
        for name, site in sites.items():
            if site["type"] == "sample" and site["is_observed"]:
                observed.append(name)
            elif site["type"] == "deterministic":
                sizes.append(Layout.of(site["value"]).size)
            elif site["type"] == "sample":
                if site["fn"].support.is_discrete:
                    raise ValueError(
                        f"The parameter {name!r} is discrete. Sum it out of the model, or if it "
                        "is data, pass its values in args."
                    )
                shape = biject_to(site["fn"].support).inverse_shape(jnp.shape(site["value"]))
                zeros[name] = jnp.zeros(shape)
        return zeros

    layout = Layout.of(jax.eval_shape(unconstrained_zeros))
    if layout.size == 0:
        raise TypeError(_NOT_A_MODEL)
    return Model(function, layout, observes=bool(observed), size_of_sites=layout.size + sum(sizes))
