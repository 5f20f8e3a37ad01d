"""Step 4, the report: from the replicates to a result, with its warnings."""

import numpy as np

from jaxboot._core.execution.placement import brought_back, run_where_it_lies
from jaxboot._core.types import AnyArray, namespace
from jaxboot._resampling.draw.engine import Draws
from jaxboot._resampling.infer.effects import combine_draws
from jaxboot._resampling.infer.variates import seeds_of
from jaxboot._resampling.result.arrays import restored
from jaxboot._resampling.result.contents import Arms, Streamed
from jaxboot._resampling.result.result import Result
from jaxboot._resampling.result.sides import sides_of
from jaxboot._resampling.sample.data import Source
from jaxboot._resampling.sample.groups import Groups, Stacked

_ARMS = Groups((("control",), ("treatment",)), (None,), True, (1, 1))


def make_result(
    draws: Draws,
    source: Source,
    bayesian: bool,
    stream: AnyArray,
    groups: Groups | None = None,
    streamed: Streamed | None = None,
    announce: bool = True,
) -> Result:
    arrays = restored(draws.mode, source.dtype, draws.origin, draws.estimate, draws.replicates)
    result = Result(  # type: ignore[call-arg, misc]
        *arrays,
        _samples=draws.samples,
        _group_seeds=seeds_of(brought_back(stream), _seed_numbers(draws, groups)),
        _layout=draws.layout,
        _column_names=draws.labels or source.column_names,
        _effect=None,
        _name=draws.name,
        bayesian=bayesian,
        _groups=groups,
        _streamed=streamed,
        _sides=None,
        _arms=None,
        _inherited=None,
        _baseline=None,
        num_omitted=source.num_omitted,
        _design_warnings=source.warnings,
    )
    return result._announced(draws.mode.eager) if announce else result


def _seed_numbers(draws: Draws, groups: Groups | None) -> np.ndarray:
    """Groups that share their clusters share a seed, as columns do."""
    numbers = np.arange(1 if groups is None else len(groups.keys))
    if groups is not None and draws.samples and not draws.samples[0].design.is_stack:
        for number, sample in zip(np.flatnonzero(groups.num_samples), draws.samples, strict=True):
            numbers[number] = number if sample.link is None else sample.link
    return numbers


def make_comparison(
    effect: str, control: Draws, treatment: Draws, source: Source, bayesian: bool, stream: AnyArray
) -> Result:
    """Return the effect, which keeps both samples as the two groups of a result of their own."""
    draws = combine_draws(effect, control, treatment)
    parts = [(own.origin, own.estimate, own.replicates) for own in (control, treatment)]
    estimate, deviations = run_where_it_lies(_side_by_side, parts)
    layout = Stacked(draws.layout.structure, draws.layout.shapes, 2)
    zeros = np.zeros(layout.size)
    both = draws._replace(layout=layout, origin=zeros, estimate=zeros, replicates=deviations)
    groups = make_result(both, source, bayesian, stream, _ARMS, announce=False)
    groups = groups._replace(_estimate=estimate, _baseline=groups._estimate)
    result = make_result(draws, source, bayesian, stream, announce=False)
    arms = Arms(groups, (0,), (1,))
    result = result._replace(_effect=effect, _arms=arms, _sides=sides_of(groups, arms.entries))
    return result._announced(draws.mode.eager)


def _side_by_side(parts: list[tuple[AnyArray, ...]]) -> tuple[AnyArray, AnyArray]:
    """Return the estimates, and the replicates' deviations from them, which keep their digits."""
    xp = namespace(parts)
    estimates = [origin + estimate for origin, estimate, _ in parts]
    deviations = [(rows - xp.nan_to_num(own, posinf=0, neginf=0)).T for _, own, rows in parts]
    return xp.concatenate(estimates), xp.concatenate(deviations).T
