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
from jaxboot.bandits.policies.hybrid import Hybrid
from jaxboot.bandits.policies.linear import Linear
from jaxboot.bandits.policies.policy import Policy
from jaxboot.bandits.policies.saving import saved_arms
from jaxboot.bandits.policies.state import State
from jaxboot.bandits.policies.thompson import Thompson
from jaxboot.bandits.serving.chosen import Decision
from jaxboot.bandits.serving.snapshot import Snapshot

__all__ = [
    "Bernoulli",
    "Churn",
    "Decision",
    "Evaluation",
    "Gaussian",
    "Histogram",
    "Hybrid",
    "Labelled",
    "Linear",
    "Logged",
    "Outcome",
    "Policy",
    "Simulation",
    "Snapshot",
    "State",
    "Thompson",
    "evaluate",
    "saved_arms",
    "simulate",
]
