"""Thompson sampling: policies to serve and learn, a simulator, and off-policy evaluation."""

from jaxboot.bandits._environments import Bernoulli, Churn, Gaussian, Labelled, Logged, Outcome
from jaxboot.bandits._evaluation import Evaluation, evaluate
from jaxboot.bandits._histogram import Histogram
from jaxboot.bandits._linear import Linear
from jaxboot.bandits._policy import Decision, Policy
from jaxboot.bandits._saving import saved_arms
from jaxboot.bandits._simulation import Simulation, simulate
from jaxboot.bandits._state import State
from jaxboot.bandits._thompson import Thompson

__all__ = [
    "Bernoulli",
    "Churn",
    "Decision",
    "Evaluation",
    "Gaussian",
    "Histogram",
    "Labelled",
    "Linear",
    "Logged",
    "Outcome",
    "Policy",
    "Simulation",
    "State",
    "Thompson",
    "evaluate",
    "saved_arms",
    "simulate",
]
