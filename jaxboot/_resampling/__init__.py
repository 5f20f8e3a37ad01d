"""The bootstrap, in three steps: sample, draw and result."""

from jaxboot._resampling.api import bayesian_bootstrap, bootstrap, compare
from jaxboot._resampling.draw.adapting import adapt_statistic
from jaxboot._resampling.draw.engine import Draws, draw_replicates
from jaxboot._resampling.draw.plan import make_plan
from jaxboot._resampling.infer.effects import no_effect
from jaxboot._resampling.result.building import make_result
from jaxboot._resampling.result.decisions import Best, Ranks
from jaxboot._resampling.result.questions import DEFAULT
from jaxboot._resampling.result.result import Result
from jaxboot._resampling.sample.data import Source
from jaxboot._resampling.sample.design import DesignOptions
from jaxboot._resampling.sample.sample import Sample, read_sample
from jaxboot._resampling.stream.accumulator import Accumulator

__all__ = ["Accumulator", "Result", "bayesian_bootstrap", "bootstrap", "compare"]
