"""Ways to draw a resample, as a row of weights."""

from jaxboot.weights._blocks import Blocks, block_length
from jaxboot.weights._design import Design
from jaxboot.weights._dirichlet import Dirichlet, sums_over_lanes
from jaxboot.weights._groups import Grouped, scheme_for
from jaxboot.weights._matrices import dirichlet, multinomial
from jaxboot.weights._multinomial import Multinomial
from jaxboot.weights._scheme import Scheme, count
from jaxboot.weights._splits import Splits, splits_for

__all__ = ["Blocks", "Scheme", "block_length", "dirichlet", "multinomial"]
