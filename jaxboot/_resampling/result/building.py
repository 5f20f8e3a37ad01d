"""The last step of a bootstrap: make a ``Result`` from the replicates, and raise its warnings.

An entry is one number of the flattened statistic, and replicates have the axes (resample, entry).
They arrive in ``Draws``, with the estimate, as distances from an origin, so that they keep their
digits. A sample is the data that was resampled, with how that was done. Each group of ``by=`` has
its own, unless one sample, a stack, holds them all. The arms of a comparison are its two samples,
control and treatment.
"""

import numpy as np

from jaxboot._core.execution.placement import brought_back, run_where_it_lies
from jaxboot._core.types import AnyArray, namespace
from jaxboot._resampling.draw.engine import Draws
from jaxboot._resampling.infer.effects import combine_draws
from jaxboot._resampling.infer.variates import seeds_of
from jaxboot._resampling.result.arrays import restore_origin
from jaxboot._resampling.result.contents import Arms, Streamed
from jaxboot._resampling.result.result import Result
from jaxboot._resampling.result.sides import sides_of
from jaxboot._resampling.sample.data import Source
from jaxboot._resampling.sample.groups import Groups, Stacked

_ARMS = Groups(
    keys=(("control",), ("treatment",)), columns=(None,), is_single=True, num_samples=(1, 1)
)


def make_result(
    draws: Draws,
    source: Source,
    bayesian: bool,
    stream: AnyArray,
    groups: Groups | None = None,
    streamed: Streamed | None = None,
    announce: bool = True,
) -> Result:
    """Return the result of these draws.

    ``source`` describes the user's data. ``stream`` is the call's random key, which seeds the
    random numbers that the default interval uses later. ``groups`` describes those of ``by=``, and
    ``streamed`` any rows that were summed as they came and not kept. A result that is not yet the
    user's is made without ``announce``, and so raises no warnings.
    """
    # Add the origin back, measure the spread, and send the arrays to the user's device.
    estimate, replicates, standard_error, num_undefined = restore_origin(
        draws.mode, source.dtype, draws.origin, draws.estimate, draws.replicates
    )
    result = Result(
        _estimate=estimate,
        _replicates=replicates,
        _standard_error=standard_error,
        _num_undefined=num_undefined,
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
    return result._with_warnings_raised(draws.mode.eager) if announce else result


def _seed_numbers(draws: Draws, groups: Groups | None) -> np.ndarray:
    """Return for each group the number from which its seed is made, which is as a rule its own.

    Groups that share clusters are linked, and all take the number of their link. They then share a
    seed, as the columns of one sample do. The random numbers that the default interval adds are
    thus independent between groups only where their data is.
    """
    numbers = np.arange(1 if groups is None else len(groups.keys))
    if groups is not None and draws.samples and not draws.samples[0].design.is_stack:
        # A group that could not be resampled has no sample, and 0 in ``num_samples``.
        for number, sample in zip(np.flatnonzero(groups.num_samples), draws.samples, strict=True):
            numbers[number] = number if sample.link is None else sample.link
    return numbers


def make_comparison(
    effect: str, control: Draws, treatment: Draws, source: Source, bayesian: bool, stream: AnyArray
) -> Result:
    """Return the result for an effect, such as the difference, between two independent samples.

    It keeps both samples as the two groups of an inner result, from which its default interval and
    its report are made.
    """
    draws = combine_draws(effect, control, treatment)
    parts = [(arm.origin, arm.estimate, arm.replicates) for arm in (control, treatment)]
    estimates, deviations = run_where_it_lies(_join_arms, parts)
    layout = Stacked(draws.layout.structure, draws.layout.shapes, 2)
    zeros = np.zeros(layout.size)
    both = draws._replace(layout=layout, origin=zeros, estimate=zeros, replicates=deviations)
    centred = make_result(both, source, bayesian, stream, _ARMS, announce=False)
    # The inner result gets the arms' true estimates. Its replicates stay deviations, which keep
    # their digits, and ``_baseline`` records that they vary about 0.
    groups = centred._replace(_estimate=estimates, _baseline=centred._estimate)

    result = make_result(draws, source, bayesian, stream, announce=False)
    # ``Arms`` says which inner groups are compared, and the sides are their counts and values.
    arms = Arms(groups, controls=(0,), treatments=(1,))
    result = result._replace(_effect=effect, _arms=arms, _sides=sides_of(groups, arms.entries))
    return result._with_warnings_raised(draws.mode.eager)


def _join_arms(parts: list[tuple[AnyArray, ...]]) -> tuple[AnyArray, AnyArray]:
    """Join the arms, each an origin, an estimate and replicates, along the axis of entries.

    Return the estimates, and the replicates' deviations from them, which keep their digits. They
    make the inner result of a comparison, with the control's entries before the treatment's.
    """
    xp = namespace(parts)
    estimates = [origin + estimate for origin, estimate, _ in parts]
    deviations = [
        (replicates - xp.nan_to_num(estimate, posinf=0, neginf=0)).T
        for _, estimate, replicates in parts
    ]
    return xp.concatenate(estimates), xp.concatenate(deviations).T
