"""Weighted statistics, each callable as ``statistic(*data, weights=w)``."""

from jaxboot.stats._moments import Correlation, Covariance, Mean, Ratio, Std, Var
from jaxboot.stats._quantiles import quantile

mean = Mean()
var = Var()
std = Std()
covariance = Covariance()
correlation = Correlation()
ratio = Ratio()
median = quantile(0.5)

__all__ = ["correlation", "covariance", "mean", "median", "quantile", "ratio", "std", "var"]
