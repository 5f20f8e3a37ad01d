"""Twenty models as their fields write them, against a long run of sequential Monte Carlo."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from numpyro import handlers, sample
from numpyro.infer import Predictive
from numpyro.infer.util import constrain_fn, potential_energy, unconstrain_fn
from scipy import optimize, special, stats

import jaxboot as jb

NUM_PARTICLES, STEPS_A_TEMPERATURE = 8192, 60
UNEVEN = np.sort(np.random.default_rng(0).uniform(0, 1, 40))
COVARIATES = np.random.default_rng(1).normal(size=(120, 3))
MODELS = {}


def simulated_at(**truth):
    def register(model):
        MODELS[model.__name__.replace("_", " ")] = model, truth
        return model

    return register


def observe(mean, sd, y):
    sample("y", dist.Normal(mean, sd), obs=y)


@simulated_at(top=12.0, km=0.3, sd=0.6)
def michaelis_menten(y=None):
    top, km = sample("top", dist.Uniform(0, 100)), sample("km", dist.LogUniform(0.001, 100))
    observe(top * UNEVEN / (km + UNEVEN), sample("sd", dist.HalfNormal(5)), y)


@simulated_at(floor=5.0, top=95.0, log_ec50=-7.2, hill=1.3)
def dose_response(y=None):
    floor, top = sample("floor", dist.Normal(0, 30)), sample("top", dist.Normal(100, 30))
    middle, hill = sample("log_ec50", dist.Uniform(-12, -3)), sample("hill", dist.LogNormal(0, 1))
    observe(
        floor + (top - floor) * jax.nn.sigmoid(2.3 * hill * (np.linspace(-10, -5, 24) - middle)),
        6,
        y,
    )


@simulated_at(absorption=1.2, elimination=0.15, volume=30.0)
def flip_flop_kinetics(y=None):
    ka, ke = (sample(name, dist.LogNormal(-1, 1.5)) for name in ("absorption", "elimination"))
    volume, hours = sample("volume", dist.LogNormal(2.5, 1.5)), np.geomspace(0.25, 24, 12)
    observe(300 / volume * ka * (jnp.exp(-ke * hours) - jnp.exp(-ka * hours)) / (ka - ke), 0.3, y)


@simulated_at(sizes=[600.0, 300.0], lifetimes=[0.8, 4.0])
def two_lifetimes(y=None):
    sizes = sample("sizes", dist.Uniform(0, 2000).expand([2]))
    lifetimes = sample("lifetimes", dist.LogUniform(0.05, 50).expand([2]))
    sample(
        "y", dist.Poisson(2 + jnp.exp(-np.linspace(0, 15, 60)[:, None] / lifetimes) @ sizes), obs=y
    )


@simulated_at(contact=0.5, recovery=0.2, seed=1e-3)
def epidemic(y=None):
    contact, recovery = (
        sample("contact", dist.LogNormal(-1, 1)),
        sample("recovery", dist.LogNormal(-1.6, 0.5)),
    )
    seed = sample("seed", dist.LogUniform(1e-5, 1e-2))

    def day(carry, _):
        new = carry[0] * -jnp.expm1(-contact * carry[1])
        return (carry[0] - new, carry[1] * jnp.exp(-recovery) + new), new

    cases = 5000 * jax.lax.scan(day, (1 - seed, seed), length=40)[1] + 0.1
    sample("y", dist.NegativeBinomial2(cases, 20), obs=y)


@simulated_at(period=17.3, speed=8.0, phase=6.1, eccentricity=0.2, periastron=1.0)
def radial_velocity(y=None):
    period, speed = sample("period", dist.LogUniform(2, 500)), sample("speed", dist.Uniform(0, 50))
    phase, omega = (sample(name, dist.Uniform(0, 2 * np.pi)) for name in ("phase", "periastron"))
    angle = 2 * np.pi * 150 * (UNEVEN - 0.5) / period + phase
    harmonic = sample("eccentricity", dist.Beta(0.867, 3.03)) * jnp.cos(2 * angle - omega)
    observe(speed * (jnp.cos(angle) + harmonic), 3, y)


@simulated_at(middle=0.62, depth=0.004, width=0.08)
def transit(y=None):
    middle, depth = sample("middle", dist.Uniform(0, 1)), sample("depth", dist.Uniform(0, 0.05))
    inside = sample("width", dist.Uniform(0.01, 0.3)) / 2 - abs(np.linspace(0, 1, 150) - middle)
    observe(1 - depth * jnp.clip(inside / 0.01, 0, 1), 0.002, y)


@simulated_at(peak=8012.0, impact=0.2, crossing=18.0)
def microlensing(y=None):
    peak, impact = sample("peak", dist.Uniform(7900, 8100)), sample("impact", dist.Uniform(0, 2))
    days = (7900 + 200 * UNEVEN - peak) / sample("crossing", dist.LogUniform(1, 300))
    square = impact**2 + days**2
    observe((square + 2) / jnp.sqrt(square * (square + 4)), 0.08, y)


@simulated_at(signal=45.0, mass=125.0, background=400.0, slope=0.03)
def bump_hunt(y=None):
    signal, mass = sample("signal", dist.Uniform(0, 200)), sample("mass", dist.Uniform(105, 155))
    background, slope = (
        sample("background", dist.Uniform(0, 2000)),
        sample("slope", dist.Uniform(0, 0.1)),
    )
    bins = np.arange(100.0, 160)
    bump = signal * jnp.exp(-((bins - mass) ** 2) / 4.5)
    sample("y", dist.Poisson(background * jnp.exp(-slope * (bins - 100)) + bump), obs=y)


@simulated_at(frequency=23.0, damping=3.0, size=1.0)
def rabi_oscillation(y=None):
    frequency, damping = (
        sample("frequency", dist.Uniform(0, 60)),
        sample("damping", dist.HalfNormal(5)),
    )
    swing = sample("size", dist.Uniform(0, 1.01)) * jnp.exp(-damping * UNEVEN) / 1.02
    sample("y", dist.Binomial(30, (1 - swing * jnp.cos(2 * np.pi * frequency * UNEVEN)) / 2), obs=y)


@simulated_at(location=40.0, scale=12.0, shape=0.15)
def annual_floods(y=None):
    location, scale = sample("location", dist.Normal(50, 50)), sample("scale", dist.HalfNormal(50))
    rate = -np.log((np.arange(40) + 0.56) / 40.12)
    shape = sample("shape", dist.Uniform(0.001, 0.6))
    observe(location + scale * (rate**-shape - 1) / shape, 2 / np.sqrt(rate + 0.05), y)


@simulated_at(shape=1.6, effects=[0.5, -0.3, 0.0], scale=900.0)
def weibull_survival(y=None):
    effects, scale = (
        sample("effects", dist.Normal(0, 2).expand([3])),
        sample("scale", dist.LogNormal(5, 3)),
    )
    sample(
        "y",
        dist.Weibull(scale * jnp.exp(COVARIATES @ effects), sample("shape", dist.Gamma(1, 0.1))),
        obs=y,
    )


@simulated_at(zeros=0.3, effects=[0.6, 0.0, -0.4], level=0.5)
def zero_inflated_counts(y=None):
    effects, level = (
        sample("effects", dist.Normal(0, 2).expand([3])),
        sample("level", dist.Normal(0, 3)),
    )
    rate = jnp.exp(level + COVARIATES @ effects)
    sample("y", dist.ZeroInflatedPoisson(sample("zeros", dist.Beta(1, 1)), rate), obs=y)


@simulated_at(occupied=0.6, detected=0.25)
def occupancy(y=None):
    occupied, detected = sample("occupied", dist.Beta(1, 1)), sample("detected", dist.Beta(1, 1))
    visits = dist.Binomial(4, detected).expand([60])
    sample("y", dist.ZeroInflatedDistribution(visits, gate=1 - occupied), obs=y)


@simulated_at(length=80.0, rate=0.25, age=-0.5, sd=0.08)
def fish_growth(y=None):
    length, rate = sample("length", dist.Uniform(0, 500)), sample("rate", dist.Uniform(0, 2))
    ages = 1 + 6 * UNEVEN - sample("age", dist.Uniform(-5, 0.9))
    observe(jnp.log(-length * jnp.expm1(-rate * ages)), sample("sd", dist.HalfCauchy(1)), y)


@simulated_at(threshold=0.4, slope=12.0, lapse=0.03)
def psychometric_curve(y=None):
    threshold, slope = (
        sample("threshold", dist.Uniform(0, 1)),
        sample("slope", dist.LogNormal(2, 1)),
    )
    seen = jax.nn.sigmoid(slope * (np.linspace(0, 1, 9) - threshold))
    sample("y", dist.Binomial(30, 0.5 + (0.5 - sample("lapse", dist.Beta(1, 20))) * seen), obs=y)


@simulated_at(knot=0.7, slopes=[1.0, -2.0], level=0.0)
def broken_stick(y=None):
    knot, slopes = (
        sample("knot", dist.Uniform(0, 1)),
        sample("slopes", dist.Normal(0, 5).expand([2])),
    )
    line = jnp.where(knot > UNEVEN, *slopes) * (UNEVEN - knot)
    observe(sample("level", dist.Normal(0, 5)) + line, 0.25, y)


@simulated_at(effect=0.3, spread=0.2, studies=np.linspace(-1.5, 1.5, 7))
def meta_analysis(y=None):
    effect, spread = sample("effect", dist.Normal(0, 1)), sample("spread", dist.HalfCauchy(0.5))
    observe(
        effect + spread * sample("studies", dist.Normal().expand([7])), np.linspace(0.1, 0.4, 7), y
    )


@simulated_at(loadings=[0.9, 0.7, -0.6, 0.5], own=[0.5, 0.6, 0.7, 0.8])
def one_factor(y=None):
    loadings, own = (
        sample("loadings", dist.Normal().expand([4])),
        sample("own", dist.Gamma(4, 6).expand([4])),
    )
    scores = dist.LowRankMultivariateNormal(jnp.zeros(4), loadings[:, None], own**2)
    sample("y", scores.expand([60]), obs=y)


@simulated_at(place=[3.0, -4.0], onset=0.0)
def earthquake_from_a_line_of_stations(y=None):
    place, onset = (
        sample("place", dist.Uniform(-20, 20).expand([2])),
        sample("onset", dist.Normal(0, 10)),
    )
    stations = np.column_stack([np.linspace(-10, 10, 6), [0, 0.05, 0, -0.05, 0, 0.05]])
    observe(onset + jnp.linalg.norm(stations - place, axis=1) / 5, 0.03, y)


def tempered(model, y, seed):
    """Anneal particles from the prior, with differential evolution's moves. It shares no code."""
    keys, rng = iter(jax.random.split(jax.random.key(seed), 1000)), np.random.default_rng(seed)
    prior = handlers.block(model, hide=["y"])
    drawn = Predictive(prior, num_samples=NUM_PARTICLES, parallel=True)(next(keys), y)
    free = jax.jit(jax.vmap(lambda values: unconstrain_fn(prior, (y,), {}, values)))(drawn)
    unravel = ravel_pytree(jax.tree.map(lambda x: x[0], free))[1]

    @jax.jit
    @jax.vmap
    def logs(row):
        before, after = (-potential_energy(m, (y,), {}, unravel(row)) for m in (prior, model))
        return jnp.nan_to_num(jnp.stack([before, after - before]), nan=-1e30, neginf=-1e30)

    @jax.jit
    def move(key, rows, power):
        def step(carry, key):
            rows, old = carry
            pair, length, luck = jax.random.split(key, 3)
            first, second = rows[jax.random.randint(pair, (2, len(rows)), 0, len(rows))]
            lengths = jnp.minimum(
                10 ** jax.random.uniform(length, (len(rows), 1), minval=-2, maxval=0.2), 1
            )
            new = logs(moved := rows + lengths * (first - second))
            gain = (new - old) @ jnp.array([1, power])
            accepts = (gain > -jax.random.exponential(luck, (len(rows),)))[:, None]
            return (jnp.where(accepts, moved, rows), jnp.where(accepts, new, old)), None

        return jax.lax.scan(step, (rows, logs(rows)), jax.random.split(key, STEPS_A_TEMPERATURE))[
            0
        ][0]

    rows, power = jax.vmap(lambda values: ravel_pytree(values)[0])(free), 0.0
    while power < 1:
        fit = np.asarray(logs(rows)[:, 1], float)

        def excess(step, fit=fit):
            return 1 / (special.softmax(step * fit) ** 2).sum() - 0.6 * (fit > -1e29).sum()

        step = (
            1 - power
            if excess(1 - power) > 0
            else optimize.brentq(excess, 1e-20, 1 - power, xtol=1e-20, maxiter=500)
        )
        places = (
            special.softmax(step * fit)
            .cumsum()
            .searchsorted((np.arange(len(fit)) + rng.random()) / len(fit))
        )
        power += step
        rows = move(next(keys), rows[places], power)
    rows = move(next(keys), move(next(keys), rows, 1.0), 1.0)
    return jax.jit(jax.vmap(lambda row: constrain_fn(prior, (y,), {}, unravel(row))))(rows)


def outcome(name):
    """Return the chains, and the largest gap between their distributions and the particles'."""
    model, truth = MODELS[name]
    at_the_truth = handlers.substitute(model, {site: jnp.asarray(x) for site, x in truth.items()})
    y = np.asarray(handlers.trace(handlers.seed(at_the_truth, 0)).get_trace()["y"]["value"])
    with warnings.catch_warnings(action="ignore"):
        chains, particles = jb.metropolis(0, model, args=(y,)), tempered(model, y, 0)
    ours = {
        site: chains.samples[site][:, ::5].reshape(-1, *x.shape[1:])
        for site, x in particles.items()
    }
    return chains, max(
        np.max(stats.ks_2samp(ours[site], x, method="asymp").statistic)
        for site, x in particles.items()
    )


def main(names=MODELS):
    print("| Model | Verdict | Modes | Largest gap |\n|---|---|--:|--:|")
    for name in names:
        chains, gap = outcome(name)
        print(f"| {name} | {chains.verdict()} | {len(chains.modes)} | {gap:.3f} |", flush=True)
