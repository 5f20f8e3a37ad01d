"""Pictures of results. Each draws on matplotlib axes, new ones by default, and returns them."""

from jaxboot.plot._corner import corner
from jaxboot.plot._posteriors import band, density, trace
from jaxboot.plot._results import distribution, forest, regret

__all__ = ["band", "corner", "density", "distribution", "forest", "regret", "trace"]
