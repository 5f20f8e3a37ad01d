"""All that calibration reads from the rows behind one group of a result.

Calibration corrects the replicates of a small or skewed sample, for the default interval. It reads
an ``Influence``, which summarises how the resampled units (rows or clusters) move the statistic,
and ``Traits``, such as the range, which the statistic declares of itself. Both have a number for
each entry of the flattened statistic.

A ``Sample`` is the data and the statistic that a result keeps. A group, of ``by=`` or else the
whole result, rests on one sample, or on two if it is a function of a comparison. Two samples are
linked if they share clusters, and are otherwise independent.

``xp`` is ``jax.numpy`` in a trace. For an eager question it is NumPy, and ``brought_back`` makes
NumPy arrays of all but large data on a device. ``run_where_data_lies`` runs a function on such data
as one program, and otherwise calls it plainly.
"""

from collections.abc import Sequence
from types import ModuleType

import jax
import numpy as np

from jaxboot._core.execution.placement import brought_back
from jaxboot._core.tree import Layout
from jaxboot._core.types import AnyArray, Numbers, namespace
from jaxboot._resampling.draw.engine import run_where_data_lies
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


def influence_and_traits(
    samples: Sequence[Sample], layout: Layout, xp: ModuleType
) -> tuple[Influence, Traits]:
    """Return the influence and the traits of one sample, or of what is derived from two.

    Calibration corrects a group's replicates by these two. Each array is flat, with a number for
    each entry of ``layout``, which maps the statistic's own shape to a flat row.
    """
    samples = tuple(brought_back(samples) if xp is np else samples)

    def flat(values: Numbers) -> AnyArray:
        if np.shape(values) == (layout.size,):
            return values
        return layout.broadcast(1.0 * values)  # as floats, since some traits are flags

    if are_linked(samples):
        joint = run_where_data_lies(joint_influence, samples)
        found = [(joint, run_where_data_lies(traits_of, sample)) for sample in samples]
    else:
        found = [_of_sample(sample) for sample in samples]
    influences = []
    traits = []
    for sample, (influence, declared) in zip(samples, found, strict=True):
        own = Traits._make(flat(field) for field in declared)
        # Only the units that bear on an entry, such as those that have its value, are counted for
        # it.
        influences.append(among_informative(influence, own.num_informative, sample))
        traits.append(own)
    if len(samples) == 1:
        return influences[0], traits[0]

    # Both samples describe the same derived quantity. ``unit`` is how far one unit could move it,
    # and ``most_df`` caps its degrees of freedom, so the more cautious of each is kept.
    larger_unit = namespace(traits).maximum(traits[0].unit, traits[1].unit)
    fewer_df = namespace(traits).minimum(traits[0].most_df, traits[1].most_df)
    joined = traits[0]._replace(unit=larger_unit, most_df=fewer_df)
    if are_linked(samples):
        # The joint influence counts the fewer of the two samples' informative units.
        return among_informative(influences[0], traits[1].num_informative, samples[1]), joined
    # The units of independent samples are summarised together, with Satterthwaite's df.
    return pooled_influence(*influences), joined


def are_linked(samples: Sequence[Sample]) -> bool:
    """Tell whether these are two samples that may share clusters.

    Their influence values must then be added cluster by cluster, since they are not independent.
    Groups that are drawn by the same clusters carry the same number as their ``link``.
    """
    return len(samples) == 2 and samples[0].link is not None and samples[0].link == samples[1].link


def influences_of(samples: Sequence[Sample], xp: ModuleType) -> list[Influence]:
    """Return the influence of each sample, or just the joint one of two that are linked.

    Where a sample holds many groups, only the entries of those that are compared are kept. BCa's
    acceleration is computed from these, and needs no traits.
    """
    samples = tuple(brought_back(samples) if xp is np else samples)
    if are_linked(samples):
        return [run_where_data_lies(joint_influence, samples)]
    return [jax.tree.map(sample.of_chosen, influence_of(sample)) for sample in samples]


def _of_sample(sample: Sample) -> tuple[Influence, Traits]:
    """Return a sample's influence and traits, in one program if that can be done.

    A long, wide table is jackknifed a few columns at a time to bound its memory, which takes a
    program for each batch.
    """
    if columns_at_once(sample):
        return influence_of(sample), run_where_data_lies(traits_of, sample)
    return run_where_data_lies(_in_one_program, sample)


def _in_one_program(sample: Sample) -> tuple[Influence, Traits]:
    """Return the influence and the traits, in a named function that a device compiles just once."""
    return influence_of(sample), traits_of(sample)
