"""Thirteen posteriors of the Stan developers' posteriordb, as unconstrained log densities.

``targets(folder)[name]`` is the dimension, the log density of a vector, and a function from that
vector to the parameters under posteriordb's names. Data is cast to the vector's type when it is
used, so the same functions serve float32 and float64.
"""

import json
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, sigmoid

# The data sets that posteriordb names otherwise than the posterior.
DATA_SETS = {
    "arma11": "arma",
    "earn_height": "earnings",
    "garch11": "garch",
    "gp_regr": "gp_pois_regr",
    "kilpisjarvi": "kilpisjarvi_mod",
    "logearn_interaction": "earnings",
}


def _read(folder, name):
    """From a clone of posteriordb, or from files like kidiq.json with its data under "data"."""
    archive = folder / f"posterior_database/data/data/{DATA_SETS.get(name, name)}.json.zip"
    if archive.exists():
        data = json.loads(zipfile.ZipFile(archive).read(archive.stem))
    elif records := list(folder.rglob(f"{name}.json")):
        data = json.loads(records[0].read_text())["data"]
    else:
        raise FileNotFoundError(f"{folder} is no clone of posteriordb: it lacks {archive.name}.")
    return {key: np.asarray(value, float) for key, value in data.items()}


def _like(v, *arrays):
    return [jnp.asarray(a, v.dtype) for a in arrays]


def _indexed(name, values):
    return {f"{name}[{i + 1}]": values[i] for i in range(len(values))}


def _normal(x, scale):
    """Zero-mean normal log density for a fixed scale, constant dropped."""
    return -0.5 * jnp.sum((x / scale) ** 2)


def _cauchy(x, scale):
    return -jnp.log1p((x / scale) ** 2)


def _residuals(r, log_sigma):
    """Log likelihood of independent N(0, exp(log_sigma)) residuals."""
    return -0.5 * jnp.sum(r**2) * jnp.exp(-2 * log_sigma) - r.size * log_sigma


def _regression(columns, y, prior=lambda b, sigma: 0.0, names=None):
    """Normal linear model on v = (coefficients, log sigma)."""
    X = np.column_stack(np.broadcast_arrays(*columns))

    def logdensity(v):
        X_, y_ = _like(v, X, y)
        b, s = v[:-1], v[-1]
        # "highest": a GPU may otherwise do float32 matrix products in TF32.
        r = y_ - jnp.matmul(X_, b, precision="highest")
        return _residuals(r, s) + prior(b, jnp.exp(s)) + s

    def constrain(v):
        b = dict(zip(names, v[:-1], strict=True)) if names else _indexed("beta", v[:-1])
        return {**b, "sigma": jnp.exp(v[-1])}

    return X.shape[1] + 1, logdensity, constrain


def _eight_schools(d):
    def logdensity(v):  # v = (z_1..z_8, mu, log tau)
        y, se = _like(v, d["y"], d["sigma"])
        z, mu, tau = v[:8], v[8], jnp.exp(v[9])
        prior = _normal(z, 1) + _normal(mu, 5) + _cauchy(tau, 5)
        return prior + _normal(y - mu - tau * z, se) + v[9]

    def constrain(v):
        tau = jnp.exp(v[9])
        return {**_indexed("theta", v[8] + tau * v[:8]), "mu": v[8], "tau": tau}

    return 10, logdensity, constrain


def _kidiq(d):
    return _regression([1, d["mom_iq"]], d["kid_score"], lambda b, s: _cauchy(s, 2.5))


def _earn_height(d):
    return _regression([1, d["height"]], d["earn"])


def _logearn_interaction(d):
    h, m = d["height"], d["male"]
    return _regression([1, h, m, h * m], np.log(d["earn"]))


def _mesquite(d):
    logged = ["diam1", "diam2", "canopy_height", "total_height", "density"]
    return _regression([1, *(np.log(d[k]) for k in logged), d["group"]], np.log(d["weight"]))


def _arK(d):
    y, K = d["y"], int(d["K"])
    lags = [y[K - k : -k] for k in range(1, K + 1)]
    names = ["alpha", *(f"beta[{k}]" for k in range(1, K + 1))]
    return _regression([1, *lags], y[K:], lambda b, s: _normal(b, 10) + _cauchy(s, 2.5), names)


def _arma11(d):
    def logdensity(v):  # v = (mu, phi, theta, log sigma)
        (y,) = _like(v, d["y"])
        mu, phi, theta, s = v
        ar_residual = y - mu - phi * jnp.concatenate([mu[None], y[:-1]])

        def step(e, a):
            e = a - theta * e
            return e, e

        _, e = jax.lax.scan(step, jnp.zeros_like(mu), ar_residual)
        prior = _normal(mu, 10) + _normal(v[1:3], 2) + _cauchy(jnp.exp(s), 2.5)
        return _residuals(e, s) + prior + s

    def constrain(v):
        return {"mu": v[0], "phi": v[1], "theta": v[2], "sigma": jnp.exp(v[3])}

    return 4, logdensity, constrain


def _garch11(d):
    def constrain(v):  # v = (mu, log alpha0, logit alpha1, logit(beta1 / (1 - alpha1)))
        beta1 = sigmoid(-v[2]) * sigmoid(v[3])
        return {"mu": v[0], "alpha0": jnp.exp(v[1]), "alpha1": sigmoid(v[2]), "beta1": beta1}

    def logdensity(v):
        y, first = _like(v, d["y"], d["sigma1"] ** 2)
        p = constrain(v)
        r2 = (y - p["mu"]) ** 2

        def step(var, r2_t):
            return p["alpha0"] + p["alpha1"] * r2_t + p["beta1"] * var, var

        _, var = jax.lax.scan(step, first, r2)
        jacobian = v[1] + jnp.sum(log_sigmoid(v[2:]) + log_sigmoid(-v[2:])) + log_sigmoid(-v[2])
        return -0.5 * jnp.sum(r2 / var + jnp.log(var)) + jacobian

    return 4, logdensity, constrain


def _kilpisjarvi(d):
    ma, sa, mb, sb = (float(d[k]) for k in ["pmualpha", "psalpha", "pmubeta", "psbeta"])

    def prior(b, sigma):
        return _normal(b[0] - ma, sa) + _normal(b[1] - mb, sb)

    return _regression([1, d["x"]], d["y"], prior, ["alpha", "beta"])


def _sblrc(d):
    return _regression(list(d["X"].T), d["y"], lambda b, s: _normal(b, 10) + _normal(s, 10))


def _low_dim_gauss_mix(d):
    def means(v):  # v = (mu1, log(mu2 - mu1), log sigma1, log sigma2, logit theta)
        return jnp.stack([v[0], v[0] + jnp.exp(v[1])])

    def logdensity(v):
        (y,) = _like(v, d["y"])
        mu, sigma = means(v), jnp.exp(v[2:4])
        log_w = log_sigmoid(jnp.stack([v[4], -v[4]]))
        a, b = (log_w[k] - v[2 + k] - 0.5 * ((y - mu[k]) / sigma[k]) ** 2 for k in (0, 1))
        prior = _normal(mu, 2) + _normal(sigma, 2) + 4 * jnp.sum(log_w)
        return jnp.sum(jnp.logaddexp(a, b)) + prior + jnp.sum(v[1:4]) + jnp.sum(log_w)

    def constrain(v):
        sigma = _indexed("sigma", jnp.exp(v[2:4]))
        return {**_indexed("mu", means(v)), **sigma, "theta": sigmoid(v[4])}

    return 5, logdensity, constrain


def _nes1972(d):
    ages = [(d["age_discrete"] == k).astype(float) for k in (2, 3, 4)]
    columns = [1, d["real_ideo"], d["race_adj"], *ages, d["educ1"], d["gender"], d["income"]]
    return _regression(columns, d["partyid7"])


def _gp_regr(d):
    def logdensity(v):  # v = log(rho, alpha, sigma)
        gap2, y = _like(v, (d["x"][:, None] - d["x"]) ** 2, d["y"])
        rho, alpha, sigma = jnp.exp(v)
        K = alpha**2 * jnp.exp(-0.5 * gap2 / rho**2) + sigma * jnp.eye(y.size, dtype=v.dtype)
        L = jnp.linalg.cholesky(K)
        w = jax.lax.linalg.triangular_solve(L, y[:, None], left_side=True, lower=True)
        prior = 24 * v[0] - 4 * rho + _normal(alpha, 2) + _normal(sigma, 1)
        return _normal(w, 1) - jnp.sum(jnp.log(jnp.diag(L))) + prior + jnp.sum(v)

    def constrain(v):
        return dict(zip(["rho", "alpha", "sigma"], jnp.exp(v), strict=True))

    return 3, logdensity, constrain


_MODELS = (
    _eight_schools,
    _kidiq,
    _earn_height,
    _logearn_interaction,
    _mesquite,
    _arK,
    _arma11,
    _garch11,
    _kilpisjarvi,
    _sblrc,
    _low_dim_gauss_mix,
    _nes1972,
    _gp_regr,
)


def targets(folder):
    names = [model.__name__[1:] for model in _MODELS]
    return {name: model(_read(folder, name)) for name, model in zip(names, _MODELS, strict=True)}
