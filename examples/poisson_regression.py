"""Doctor visits in the RAND Health Insurance Experiment, which statsmodels ships.

The counts vary far more than a Poisson's would, so the model's own standard errors are too small.
The bootstrap's do not rest on the model, and agree with the sandwich.
"""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import statsmodels.api as sm

import jaxboot as jb

data = sm.datasets.randhie.load_pandas()
x, visits = sm.add_constant(data.exog), data.endog


def poisson(beta, x, y):
    return jnp.exp(x @ beta) - y * (x @ beta)


result = jb.bootstrap(0, (x, visits), jb.stats.m_estimator(poisson, np.zeros(x.shape[1])), 2000)
model = sm.GLM(visits, x, sm.families.Poisson())
errors = pd.DataFrame({"Poisson": model.fit().bse, "sandwich": model.fit(cov_type="HC0").bse})
errors["bootstrap"] = result.standard_error
print("Standard errors", errors.round(4), sep="\n", end="\n\n")
print(result.map(jnp.exp).summary())  # each column's rate ratio
