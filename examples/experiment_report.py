"""Three variants in four countries: every lift on two metrics, with one error rate for them all."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxboot as jb

# A log of visits, in which variant B raises spending by 10% and C does nothing.
rng, size = np.random.default_rng(0), 15_000
users = pd.DataFrame({"variant": rng.choice(["control", "B", "C"], size)})
users["country"] = rng.choice(["BR", "DE", "IN", "US"], size)
users["before"] = rng.gamma(4, 2.5, size)  # a visit's mean spending before the experiment
log = users.loc[users.index.repeat(1 + rng.poisson(2, size))].reset_index(names="user")
log["spend"] = log.before * np.where(log.variant == "B", 1.1, 1) * rng.gamma(9, 1 / 9, len(log))
log["minutes"] = rng.gamma(9, 0.3 + log.before / 30)

metrics, groups = log[["spend", "minutes"]], (log.variant, log.country)
result = jb.bootstrap(0, metrics, by=groups, clusters=log.user, covariates=log.before)
lifts = result.against("control", effect="lift")
print(lifts.summary(simultaneous=True))
jb.plot.forest(lifts, simultaneous=True)
plt.savefig("experiment_report.png", dpi=110)
