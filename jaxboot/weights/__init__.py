"""Ways to draw a resample, as a row of weights."""

from jaxboot.weights._blocks import Blocks
from jaxboot.weights._matrices import dirichlet, multinomial

__all__ = ["Blocks", "dirichlet", "multinomial"]
