"""Weighted statistics, each callable as ``statistic(*data, weights=w)``."""

from jaxboot.stats._auc import Auc
from jaxboot.stats._moments import Correlation, Covariance, Mean, Ratio, Std, Var
from jaxboot.stats._quantiles import quantile, trimmed_mean
from jaxboot.stats._regression import Logistic, Ols

mean = Mean()
var = Var()
std = Std()
covariance = Covariance()
correlation = Correlation()
ratio = Ratio()
median = quantile(0.5)
ols = Ols()
logistic = Logistic()
auc = Auc()

__all__ = [
    "auc",
    "correlation",
    "covariance",
    "logistic",
    "mean",
    "median",
    "ols",
    "quantile",
    "ratio",
    "std",
    "trimmed_mean",
    "var",
]
