"""Three variants in five countries: every lift on two metrics, with one error rate for them all."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxboot as jb

# A log of visits. Variant B raises spending by 10%, and C does nothing.
rng, size = np.random.default_rng(0), 15_000
users = pd.DataFrame(
    {
        "variant": rng.choice(["control", "B", "C"], size),
        "country": rng.choice(["BR", "DE", "IN", "JP", "US"], size),
        "before": rng.gamma(4, 2.5, size),  # a visit's mean spending before the experiment
    }
)
log = users.loc[users.index.repeat(1 + rng.poisson(2, size))].reset_index(names="user")
log["spend"] = log.before * np.where(log.variant == "B", 1.1, 1) * rng.gamma(9, 1 / 9, len(log))
log["minutes"] = rng.gamma(9, 0.3 + log.before / 30)

# CUPED: take out what the pre-period predicts. The variants cannot have changed that.
centred = log.before - log.groupby("country").before.transform("mean")
metrics = log[["spend", "minutes"]].apply(lambda y: y - centred * y.cov(centred) / centred.var())

result = jb.bootstrap(0, metrics, by=(log.variant, log.country), clusters=log.user)
lifts = result.against("control", effect="lift")

table = lifts.summary(simultaneous=True).to_pandas()[["estimate", "low", "high"]]
table["clear"] = (table.low > 0) | (table.high < 0)
print(table.round(3))

jb.plot.forest(lifts, simultaneous=True)
plt.savefig("experiment_report.png", dpi=110)
