"""A policy in the form that a compiled function takes, so that new options compile nothing.

A policy is static under ``jit``, so each new bound or prior would be a new program. Here its
numeric options are replaced by fixed *stand-ins*, and their true values go beside it as an array.

JAX narrows a float64 argument unless x64 mode is on. So the options travel as 32-bit words, and
become float64 again wherever the program turns that mode on, to work on the arms' running sums of
rewards.

The policy's ``_stand_ins`` names the options to take out, and its ``_draw_inputs`` gives the arrays
that its draws read outside that mode.
"""

import jax
import numpy as np
from jax import lax

from jaxboot._core.execution.hardware import NUMPY, current_hardware
from jaxboot._core.tree import Layout, Tree, flatten, static
from jaxboot._core.types import FLOAT64, AnyArray, PyTree
from jaxboot.bandits.policies.model import RewardModel


class PolicyArgument(Tree):
    """A policy, split into its static form and the arrays of its numeric options."""

    policy: RewardModel  # with stand-ins for those options
    layout: Layout = static()  # turns the flat numbers back into a dict of options
    words: AnyArray  # (numbers, 2): the bits of each float64
    draw_inputs: dict[str, PyTree]  # the fields that draws read, in 32 bits

    @classmethod
    def of(cls, policy: RewardModel) -> "PolicyArgument":
        """Split a policy, and drop its arms' names.

        Choosing, learning and simulating all pass the result to their compiled functions, which
        know arms only by number. A user's subclass may branch on its options, so of those only an
        array prior is taken out.
        """
        policy = policy._replace(_names=None)
        stand_ins = policy._stand_ins() if policy._is_built_in else {}
        # A function, such as a statistic, is replaced but has no numbers to carry.
        numeric = [name for name, value in stand_ins.items() if not callable(value)]
        options = {name: np.asarray(getattr(policy, name), FLOAT64) for name in numeric}
        draw_inputs = policy._draw_inputs() if policy._is_built_in else {}
        # An array prior is (mean, strength), with a second axis if each arm has its own.
        prior = getattr(policy, "prior", None)
        if isinstance(prior, np.ndarray):
            if prior.ndim == 2:  # arms that are only padding take the last real arm's prior
                num_spare = policy.num_arms - prior.shape[1]
                prior = np.pad(prior, ((0, 0), (0, num_spare)), "edge")
            stand_ins["prior"] = (0.5, 1.0)  # any fixed (mean, strength) would do
            options["prior"] = prior
        numbers = flatten(options, FLOAT64) if options else np.empty(0)
        words = numbers.view(np.uint32).reshape(-1, 2)
        return cls(policy._replace(**stand_ins), Layout.of(options), words, draw_inputs)

    def in_float64(self) -> RewardModel:
        """Return the policy with its own options. In JAX, this needs x64 mode to be on.

        A compiled function calls this before it checks, sums or fits rewards, where the stand-ins
        would give wrong numbers.
        """
        # Outside jit, a posterior may be fitted in NumPy.
        if current_hardware() is NUMPY:
            numbers = self.words.view(FLOAT64)[:, 0]
        else:
            numbers = lax.bitcast_convert_type(self.words, jax.numpy.float64)
        return self.policy._replace(**self.layout.unflatten(numbers))
