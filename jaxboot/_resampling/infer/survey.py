"""All that calibration reads from the rows behind one group of a result."""

from collections.abc import Sequence
from types import ModuleType

import jax
import numpy as np

from jaxboot._core.execution.placement import brought_back
from jaxboot._core.tree import Layout
from jaxboot._core.types import AnyArray, Numbers, namespace
from jaxboot._resampling.draw.engine import with_its_data
from jaxboot._resampling.infer.influence import (
    Influence,
    among_informative,
    columns_at_once,
    influence_of,
    joint_influence,
)
from jaxboot._resampling.infer.profile import pooled_influence
from jaxboot._resampling.infer.traits import Traits, traits_of
from jaxboot._resampling.sample.sample import Sample


def survey(samples: Sequence[Sample], layout: Layout, xp: ModuleType) -> tuple[Influence, Traits]:
    """Return flat arrays for one sample, or for what is derived from two."""
    samples = tuple(brought_back(samples) if xp is np else samples)

    def flat(values: Numbers) -> AnyArray:
        return values if np.shape(values) == (layout.size,) else layout.broadcast(1.0 * values)

    if are_linked(samples):
        influences = [with_its_data(joint_influence, samples)] * 2
        declared = [with_its_data(traits_of, sample) for sample in samples]
    else:
        influences, declared = map(list, zip(*map(_of_sample, samples), strict=True))
    traits = [Traits._make(map(flat, own)) for own in declared]
    influences = [
        among_informative(influence, own.num_informative)
        for influence, own in zip(influences, traits, strict=True)
    ]
    if len(samples) == 1:
        return influences[0], traits[0]
    joined = traits[0]._replace(unit=namespace(traits).maximum(traits[0].unit, traits[1].unit))
    if are_linked(samples):
        return among_informative(influences[0], traits[1].num_informative), joined
    return pooled_influence(*influences), joined


def are_linked(samples: Sequence[Sample]) -> bool:
    """Tell whether these are two samples that may share clusters."""
    return len(samples) == 2 and samples[0].link is not None and samples[0].link == samples[1].link


def influences_of(samples: Sequence[Sample], xp: ModuleType) -> list[Influence]:
    """Return that of each sample, or the joint one of two that are linked."""
    samples = tuple(brought_back(samples) if xp is np else samples)
    if are_linked(samples):
        return [with_its_data(joint_influence, samples)]
    return [jax.tree.map(sample.of_chosen, influence_of(sample)) for sample in samples]


def _of_sample(sample: Sample) -> tuple[Influence, Traits]:
    if columns_at_once(sample):
        return influence_of(sample), with_its_data(traits_of, sample)
    return with_its_data(_in_one_program, sample)


def _in_one_program(sample: Sample) -> tuple[Influence, Traits]:
    return influence_of(sample), traits_of(sample)
