"""A leaderboard of ten models, on questions that come in clusters about one passage."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxboot as jb

# A passage may be hard for all models, or may happen to suit one.
rng = np.random.default_rng(0)
passage = np.repeat(np.arange(300), rng.integers(2, 12, 300))
skill = np.linspace(1.6, 0.2, 10)
ease = rng.normal(0, 1, (300, 1)) + rng.normal(0, 0.5, (300, 10))
is_right = skill + ease[passage] + rng.logistic(size=(len(passage), 1)) > rng.normal(
    size=(len(passage), 10)
)
answers = pd.DataFrame(is_right, columns=[f"model {letter}" for letter in "ABCDEFGHIJ"])

scores = jb.bootstrap(0, answers, clusters=passage)
print(scores.ranks(), end="\n\n")

# All models saw the same questions, so their differences are surer than their scores.
gaps = scores.against(answers.mean().idxmax())
print(gaps.summary(simultaneous=True))
jb.plot.forest(gaps, simultaneous=True)
plt.savefig("leaderboard.png", dpi=110)
