"""An A/B test from a table of sessions to a decision.

Users were randomised, but the metric is revenue per page view. A user's sessions are alike, so
users are what must be resampled: treating sessions as independent overstates the evidence.
"""

import numpy as np
import pandas as pd

import jaxboot as jb

rng = np.random.default_rng(0)
user = np.repeat(np.arange(20_000), rng.geometric(0.15, 20_000))
treated, appetite = user % 2 == 1, rng.lognormal(0, 0.8, 20_000)[user]
views = 1 + rng.poisson(3, len(user))
sessions = pd.DataFrame(
    {
        "user": [f"user-{number}" for number in user],
        "group": np.where(treated, "treatment", "control"),
        "views": views,
        "revenue": rng.gamma(views, appetite * np.where(treated, 0.108, 0.1)),
        "clicks": rng.binomial(views, np.where(treated, 0.204, 0.2)),
        "complaints": rng.binomial(views, 0.01),
    }
)

control, treatment = (sessions[sessions.group == group] for group in ("control", "treatment"))
metrics = ["revenue", "clicks", "complaints"]
data = (control[metrics], control.views), (treatment[metrics], treatment.views)
lift = jb.compare(0, *data, jb.stats.ratio, effect="lift", clusters=(control.user, treatment.user))
print(lift.summary())

naive = jb.compare(0, *data, jb.stats.ratio, effect="lift", num_resamples=2000)
axes = jb.plot.forest({"users resampled": lift, "sessions resampled (wrong)": naive})
axes.figure.savefig("ab_test.png", dpi=110)

# Ship if revenue surely rose and complaints surely rose by under 15%.
least_revenue = lift.interval(alternative="greater").low[0]
most_complaints = lift.interval(alternative="less").high[2]
print(f"Revenue per view: at least {least_revenue:+.1%}.")
print(f"Complaints per view: at most {most_complaints:+.1%}.")
print("Ship it." if least_revenue > 0 and most_complaints < 0.15 else "Do not ship it yet.")
