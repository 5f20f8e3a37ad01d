"""Step 4, the report: from the draws to a result, with its warnings."""

from jaxboot._resampling.draw.engine import Draws
from jaxboot._resampling.result.arrays import restored
from jaxboot._resampling.result.result import Result
from jaxboot._resampling.sample.data import Source
from jaxboot._resampling.sample.groups import Groups


def make_result(
    draws: Draws,
    source: Source,
    bayesian: bool,
    effect: str | None = None,
    groups: Groups | None = None,
    announce: bool = True,
) -> Result:
    arrays = restored(draws.mode, source.dtype, draws.origin, draws.estimate, draws.replicates)
    about = (
        draws.samples,
        draws.layout,
        draws.labels or source.column_names,
        effect,
        draws.name,
        bayesian,
        groups,
    )
    result = Result(*arrays, *about, source.num_omitted, source.warnings)  # type: ignore[call-arg]
    return result._announced(draws.mode.eager) if announce else result
