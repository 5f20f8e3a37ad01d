"""A statistic of several metrics that are each missing from different rows."""

from collections.abc import Sequence
from typing import Any, Self

from jax import Array

from jaxboot._core.types import AnyArray, OptionalArray, PyTree, namespace
from jaxboot.stats._base import Statistic, Switches
from jaxboot.stats._frame import Frame
from jaxboot.stats._moment import Moment
from jaxboot.stats._quantiles import each_column


class ByMetric(Statistic):
    """Its last argument has a weight for each entry: 0 where the entry only fills a gap."""

    statistic: Any
    columnwise = True

    @property
    def name(self) -> str:
        return self.statistic.name

    @property
    def _has_influence(self) -> bool:
        return self.statistic._has_influence

    @property
    def _switches(self) -> Switches:  # type: ignore[override]
        own = self.statistic._switches
        return Switches(in_numpy=own.in_numpy, pads=own.pads, pools=own.pools)

    def _in_kernel(self) -> Self:
        return self._replace(statistic=self.statistic._in_kernel())

    def _constants_for(self, frame: Frame) -> PyTree:
        return self.statistic._constants_for(frame)

    def frame(self, *data: AnyArray) -> Frame:
        return self.statistic.frame(*data[:-1])

    def range_of(self, *data: AnyArray) -> tuple[AnyArray, AnyArray]:
        return self.statistic.range_of(*data[:-1])

    def _is_proportion(self, *data: AnyArray) -> AnyArray:
        return self.statistic._is_proportion(*data[:-1])

    @property
    def _quantile_levels(self) -> tuple[float, ...]:
        return self.statistic._quantile_levels

    def _classes(self, *data: AnyArray) -> OptionalArray:
        return self.statistic._classes(*data[:-1])

    def _exposure(self, *data: AnyArray) -> AnyArray:
        own = self.statistic._exposure(*data[:-1])
        return (data[-1] > 0) * (1 if own is None else own)

    def _denominator(self, *data: AnyArray) -> OptionalArray:
        column = self.statistic._denominator(*data[:-1])
        return None if column is None else column * data[-1]

    def prepare(self, frame: Frame, *data: AnyArray) -> Any:
        return data[-1] > 0, self.statistic.prepare(frame, *data[:-1])

    def evaluate(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        return each_column(
            lambda column: self.statistic.evaluate(constants, column[1], weights * column[0]),
            prepared,
            weights,
        )

    def influence(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        def of_column(column: tuple[Array, Any]) -> Array:
            present, own = column
            return (self.statistic.influence(constants, own, weights * present).T * present).T

        return each_column(of_column, prepared, weights)


class MomentByMetric(Moment, ByMetric):
    """Each metric's total weight is one more term."""

    columnwise = True
    _switches = ByMetric._switches  # type: ignore[assignment]

    def _frame_of_part(self, *data: AnyArray) -> Frame:
        return self.statistic._frame_of_part(*data[:-1])

    def _suits_float32(self, size: int, smooth: bool, frame: Frame) -> bool:
        return False  # a metric with gaps may be a tiny sample inside a large one

    def terms(self, frame: Frame, *data: AnyArray) -> tuple[AnyArray, ...]:
        *data_alone, weights = data
        where, terms = namespace(data).where, self.statistic._terms_of(frame, *data_alone)
        return *(where(weights > 0, term, 0) * weights for term in terms), weights

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        *own, share = means
        return self.statistic.finish(constants, tuple(mean / share for mean in own), total * share)

    def rebase(
        self, sums: Sequence[AnyArray], total: AnyArray, old: Frame, new: Frame
    ) -> tuple[AnyArray, ...]:
        return *self.statistic.rebase(sums[:-1], sums[-1], old, new), sums[-1]


def by_metric(statistic: Statistic) -> Any:
    return (MomentByMetric if isinstance(statistic, Moment) else ByMetric)(statistic)
