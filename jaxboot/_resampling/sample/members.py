"""Make each group of ``by=`` a sample of its own, for when the groups are drawn one at a time.

A sample is the group's data with its statistic, its design and its stream, the random state from
which its weights are hashed. The design's scheme draws a weight for each unit, which is a row or a
cluster. A row's weight is its unit's, times any fixed multiplier. Each sample comes with a
``Source``, which describes the user's data for the result.

Each group has its own substream of the call's. But groups that share clusters are linked: they take
one stream and one scheme over all their clusters, so that a cluster has the same weight in each of
them.
"""

from functools import cached_property
from typing import Any

import numpy as np

from jaxboot._core.grouping import group_sums
from jaxboot._core.inputs.labels import numbered
from jaxboot._core.types import AnyArray, is_traced
from jaxboot._resampling.sample.data import Source
from jaxboot._resampling.sample.design import read_design
from jaxboot._resampling.sample.groups import rows_of_each
from jaxboot._resampling.sample.sample import Rows, Sample, sample_of
from jaxboot.random import substream
from jaxboot.stats import check_weighted
from jaxboot.weights import GROUP_BRANCH, Design


class GroupSamples:
    """Makes the sample of any one group from the rows of the whole call.

    ``rows`` holds the call's data, statistic and options, and ``labels`` each row's group number.
    ``links`` holds for each group the lowest number among those that it is linked with, which is
    called its link, or -1 if it shares no cluster.
    """

    def __init__(
        self, stream: AnyArray, rows: Rows, labels: AnyArray, links: np.ndarray, bayesian: bool
    ) -> None:
        self.stream = stream
        self.rows = rows
        self.labels = labels
        self.links = links
        self.bayesian = bayesian
        # For each link, the rows of all its groups and the design over those rows.
        self._shared: dict[int, tuple[np.ndarray, Design]] = {}

    def sample(self, number: int, statistic: Any = None) -> tuple[Sample, Source]:
        """Return the sample of the group ``number``, ready to be drawn from, and its ``Source``.

        ``statistic`` replaces the call's. It passes on what an earlier group has shown, that a
        user's function must run on the host, so that no group tries to trace it again.
        """
        rows = self.rows._replace(statistic=statistic or self.rows.statistic)
        link = None if self.links[number] < 0 else int(self.links[number])
        # A group with missing values must draw a weight for each row, with no shortcut such as
        # drawing equal rows together. So all that are linked do the same.
        if link is not None and rows.has_gaps:
            rows = rows._replace(rowwise=True)
        # The branch keeps the groups' substreams apart from others of the same number.
        stream = substream(self.stream, number if link is None else link, GROUP_BRANCH)
        if is_traced(self.labels):
            return self._masked(stream, rows, number, link)
        if link is not None and not is_traced(rows.options.clusters):
            # A linked group is drawn as weights on its own rows, so its statistic must take them.
            check_weighted(rows.statistic, "a cluster that spans groups of by=")
        own = self._rows_of_each[number]
        sample, source = sample_of(stream, rows.select(own), self.bayesian, is_one_group=True)
        if link is not None:
            return self._linked(sample, own, link), source
        if source.strata is not None and not is_traced(source.strata):
            # Keep the call's own numbers of its strata, by which a permutation test matches them
            # with another group's.
            first_rows = numbered("strata", source.strata).first_rows
            sample = sample._replace(shared_strata=source.strata[first_rows])
        return sample, source

    @cached_property
    def _rows_of_each(self) -> list[np.ndarray]:
        """The numbers of each group's rows, found once, by which each group is cut out."""
        return rows_of_each(self.labels, len(self.links))

    def _linked(self, sample: Sample, own: np.ndarray, link: int) -> Sample:
        """Give the sample of a group, whose rows are ``own``, the scheme of its linked set.

        All groups of the set then draw the same weights for the same clusters, so that a contrast
        between them keeps their correlation. The set's design is made once, for its first group.
        """
        if link not in self._shared:
            rows = np.flatnonzero(self.links[self.labels] == link)
            options = self.rows.options.rows(rows)
            self._shared[link] = rows, read_design(rows, self.bayesian, options)
        rows, shared = self._shared[link]
        # Multipliers tell the intervals which clusters have rows in this group.
        multipliers = sample.design.multipliers
        design = Design(
            shared.scheme,
            shared.unit_of_row[np.searchsorted(rows, own)],
            multipliers=np.ones(len(own), np.int32) if multipliers is None else multipliers,
            valid=shared.valid & sample.design.valid,
        )
        return sample._replace(design=design, link=link)

    def _masked(
        self, stream: AnyArray, rows: Rows, number: int, link: int | None
    ) -> tuple[Sample, Source]:
        """Return a group under traced labels, as all the rows with no weight on the other groups'.

        A trace cannot cut a group out. An unlinked group gives the other rows a frequency of 0, so
        that they are never drawn. A linked one draws all clusters, and multiplies those rows by 0.
        A trace cannot raise either, so a bad label (-1) or a lone cluster clears the design's flag
        ``valid``, which makes the result NaN.
        """
        options = rows.options
        is_own = self.labels == number
        check_weighted(rows.statistic, "a traced by=")
        if options.blocks is not None or options.scheme is not None:
            raise ValueError("A traced by= cannot be combined with blocks or a scheme.")
        if link is None:
            frequencies = is_own if options.frequencies is None else is_own * options.frequencies
            rows = rows._replace(options=options._replace(frequencies=frequencies))
        sample, source = sample_of(stream, rows, self.bayesian, is_one_group=True)
        design = sample.design._replace(valid=sample.design.valid & (self.labels >= 0).all())
        if link is not None:
            weights = is_own.astype(np.int32)
            weights = weights if design.multipliers is None else weights * design.multipliers
            num_clusters = (group_sums(weights, design.unit_of_row, design.scheme.size) > 0).sum()
            design = design._replace(multipliers=weights, valid=design.valid & (num_clusters > 1))
        elif source.strata is not None:
            # It holds all the call's strata, so their numbers already match the other groups'.
            sample = sample._replace(shared_strata=np.arange(design.scheme._stratification()[1]))
        return sample._replace(design=design, link=link), source
