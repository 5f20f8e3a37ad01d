"""NumPyro models, sampled in their unconstrained space."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxboot._backend import pytree
from jaxboot._functions import Function, isolated
from jaxboot._layout import Layout
from jaxboot.mcmc._target import Density

_NOT_A_MODEL = (
    "With no initial position, log_density must be a NumPyro model that takes args and samples "
    "at least one parameter. For a log density, pass initial."
)


@pytree
class Model(Density):
    def log_density(self, position: Any) -> Array:
        from numpyro.infer.util import potential_energy

        return -potential_energy(self.function, (), {}, position)

    @jax.jit
    def samples(self, rows: Array) -> Any:
        return jax.vmap(jax.vmap(self._constrain))(self.layout.unflatten(rows))

    def _constrain(self, position: Any) -> Any:
        from numpyro.infer.util import constrain_fn

        return isolated(
            lambda: constrain_fn(self.function, (), {}, position, return_deterministic=True)
        )


def read_model(function: Function) -> Model:
    from numpyro import handlers
    from numpyro.distributions import biject_to
    from numpyro.infer import init_to_feasible

    def unconstrained_zeros() -> dict[str, Array]:
        feasible = handlers.substitute(handlers.seed(function, 0), substitute_fn=init_to_feasible)
        try:
            sites = handlers.trace(feasible).get_trace()
        except TypeError as error:
            raise TypeError(f"{_NOT_A_MODEL} Calling it gave: {error}") from error
        zeros = {}
        for name, site in sites.items():
            if site["type"] == "sample" and not site["is_observed"]:
                if site["fn"].support.is_discrete:
                    raise ValueError(
                        f"The parameter {name!r} is discrete. Sum it out of the model."
                    )
                shape = biject_to(site["fn"].support).inverse_shape(jnp.shape(site["value"]))
                zeros[name] = jnp.zeros(shape)
        return zeros

    layout = Layout.of(jax.eval_shape(unconstrained_zeros))
    if layout.size == 0:
        raise TypeError(_NOT_A_MODEL)
    return Model(function, layout)
