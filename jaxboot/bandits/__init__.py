"""Thompson sampling: policies to serve and learn, a simulator, and off-policy evaluation."""

from jaxboot.bandits.offline.environments import (
    Bernoulli,
    Churn,
    Gaussian,
    Labelled,
    Logged,
    Outcome,
)
from jaxboot.bandits.offline.evaluation import Evaluation, evaluate
from jaxboot.bandits.offline.simulation import Simulation, simulate
from jaxboot.bandits.policies.histogram import Histogram
from jaxboot.bandits.policies.linear import Linear
from jaxboot.bandits.policies.policy import Decision, Policy
from jaxboot.bandits.policies.saving import saved_arms
from jaxboot.bandits.policies.state import State
from jaxboot.bandits.policies.thompson import Thompson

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
