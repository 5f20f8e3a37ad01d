"""Ways to draw a resample, as a row of weights.

A ``Scheme`` draws a weight for each unit, which is a row of the data or a cluster of rows. A
``Design`` turns those into the weights of the rows. Start at ``_scheme.py``.
"""

from jaxboot.weights._blocks import Blocks, block_length
from jaxboot.weights._counts import Counts
from jaxboot.weights._design import Design
from jaxboot.weights._dirichlet import Dirichlet, sums_over_lanes
from jaxboot.weights._ids import for_ids, law_of_a_weight, weights_of_ids, words_of_ids
from jaxboot.weights._layout import HEAVY, SHORT_TABLE, scheme_for, segments_for
from jaxboot.weights._long import LONG, LongMultinomial
from jaxboot.weights._matrices import dirichlet, multinomial
from jaxboot.weights._multinomial import Multinomial
from jaxboot.weights._scheme import Scheme, count_picks
from jaxboot.weights._segments import GROUP_BRANCH, MOST_TERMS_LOOKED_UP, Nesting, Segments
from jaxboot.weights._splits import Splits, splits_for

__all__ = ["Blocks", "Scheme", "block_length", "dirichlet", "for_ids", "multinomial"]
