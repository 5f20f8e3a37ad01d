"""The bootstrap, in four steps: sample, plan, engine, report."""

from jaxboot._resampling.api import bayesian_bootstrap, bootstrap, compare
from jaxboot._resampling.data import Source
from jaxboot._resampling.design import DesignOptions
from jaxboot._resampling.effects import no_effect
from jaxboot._resampling.engine import Draws, draw
from jaxboot._resampling.plan import make_plan
from jaxboot._resampling.report import make_result
from jaxboot._resampling.result import Result
from jaxboot._resampling.sample import Sample, read_sample
from jaxboot._resampling.stream import Accumulator

__all__ = ["Accumulator", "Result", "bayesian_bootstrap", "bootstrap", "compare"]
