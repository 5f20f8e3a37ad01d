"""Is one classifier better than another? Both are scored on the same resamples of one test set."""

import numpy as np
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import jaxboot as jb

x, y = make_classification(3000, n_informative=6, flip_y=0.1, weights=[0.8], random_state=0)
x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=1000, random_state=0)
models = LogisticRegression(), RandomForestClassifier(min_samples_leaf=5, random_state=0)
scores = np.column_stack([m.fit(x_train, y_train).predict_proba(x_test)[:, 1] for m in models])


def log_losses(y, scores, sample_weight):
    """JAX cannot trace scikit-learn, so this runs on the host."""
    return np.array([log_loss(y, column, sample_weight=sample_weight) for column in scores.T])


results = {
    "AUC": jb.bootstrap(0, (y_test, scores), jb.stats.auc),
    "Average precision": jb.bootstrap(0, (y_test, scores), jb.stats.average_precision),
    "F1": jb.bootstrap(0, (y_test, scores > 0.5), jb.stats.f1),
    "Log loss": jb.bootstrap(0, (y_test, scores), log_losses, 1000),
}
print("The forest less the logistic regression, with a 95% interval:")
for name, result in results.items():
    gain = result.against(0)
    (estimate,), (low,), (high,) = gain.estimate, *gain.interval()
    print(f"{name:>18} {estimate:+.3f} ({low:+.3f} to {high:+.3f})")
