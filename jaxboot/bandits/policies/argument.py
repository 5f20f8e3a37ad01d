"""A policy as a kernel takes it: with its numeric options as arrays, so new ones compile nothing.

JAX narrows a float64 argument unless x64 mode is on. So the options travel as 32-bit words, and
become float64 again inside the scopes that work on the totals.
"""

import jax
import numpy as np
from jax import lax

from jaxboot._core.execution.hardware import NUMPY, current_hardware
from jaxboot._core.tree import Layout, Tree, flatten, static
from jaxboot._core.types import FLOAT64, AnyArray, PyTree
from jaxboot.bandits.policies.model import RewardModel


class Argument(Tree):
    policy: RewardModel  # with stand-ins for those options
    layout: Layout = static()  # of a dict of them
    words: AnyArray
    draw_inputs: dict[str, PyTree]  # the fields that draws read, in 32 bits

    @classmethod
    def of(cls, policy: RewardModel) -> "Argument":
        """A user's subclass may branch on its options, so only a built-in's become arrays."""
        policy = policy._replace(_names=None)
        is_built_in = policy._is_built_in
        stand_ins = policy._stand_ins() if is_built_in else {}
        numeric = [name for name, value in stand_ins.items() if not callable(value)]
        options = {name: np.asarray(getattr(policy, name), FLOAT64) for name in numeric}
        draw_inputs = policy._draw_inputs() if is_built_in else {}
        if isinstance(prior := getattr(policy, "prior", None), np.ndarray):
            if prior.ndim == 2:  # spare places take the last arm's
                prior = np.pad(prior, ((0, 0), (0, policy.num_arms - prior.shape[1])), "edge")
            stand_ins["prior"], options["prior"] = (0.5, 1.0), prior
        numbers = flatten(options, FLOAT64) if options else np.empty(0)
        words = numbers.view(np.uint32).reshape(-1, 2)
        blank = policy._replace(**stand_ins)
        return cls(blank, Layout.of(options), words, draw_inputs)

    def in_float64(self) -> RewardModel:
        """Return the policy with its own options. In JAX, this needs x64 mode to be on."""
        if current_hardware() is NUMPY:
            numbers = self.words.view(FLOAT64)[:, 0]
        else:
            numbers = lax.bitcast_convert_type(self.words, jax.numpy.float64)
        return self.policy._replace(**self.layout.unflatten(numbers))
