"""Weighted statistics, each callable as ``statistic(*data, weights=w)``.

A bootstrap resample is a weight for each row, so every statistic here is a function of the data and
such weights. Subclass ``Statistic`` to add one, or ``Moment`` if it is a function of weighted
means.
"""

from jaxboot.stats._auc import Auc, AveragePrecision
from jaxboot.stats._base import Statistic, evaluate
from jaxboot.stats._classification import (
    F1,
    Precision,
    Recall,
    has_classes,
    of_coded_classes,
    with_classes_coded,
)
from jaxboot.stats._descriptive import Correlation, Covariance, Mean, Ratio, Std, Total, Var
from jaxboot.stats._frame import Frame, broadcastable, metric_shape
from jaxboot.stats._functions import (
    UserStatistic,
    as_built_in,
    as_statistic,
    check_weighted,
    name_of,
)
from jaxboot.stats._m_estimator import m_estimator
from jaxboot.stats._missing import ByMetric, by_metric
from jaxboot.stats._moment import Moment
from jaxboot.stats._on_host import ClusterIdColumns, HostCaller, OriginalArguments
from jaxboot.stats._quantiles import quantile, trimmed_mean
from jaxboot.stats._raw import cast_raw_data
from jaxboot.stats._regression import Logistic, Ols, symmetric_matrices
from jaxboot.stats._tile import Tile

mean = Mean()
total = Total()
var = Var()
std = Std()
covariance = Covariance()
correlation = Correlation()
ratio = Ratio()
median = quantile(0.5)
ols = Ols()
logistic = Logistic()
auc = Auc()
average_precision = AveragePrecision()
precision = Precision()
recall = Recall()
f1 = F1()

__all__ = [
    "Frame",
    "Moment",
    "Statistic",
    "auc",
    "average_precision",
    "correlation",
    "covariance",
    "f1",
    "logistic",
    "m_estimator",
    "mean",
    "median",
    "ols",
    "precision",
    "quantile",
    "ratio",
    "recall",
    "std",
    "total",
    "trimmed_mean",
    "var",
]
