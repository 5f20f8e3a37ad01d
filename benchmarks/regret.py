"""What the learnt prior earns, beside the flat one, uniform choice and a policy that knows more."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot.bandits import (
    Bernoulli,
    Churn,
    Linear,
    Logged,
    Outcome,
    Policy,
    Thompson,
    evaluate,
    simulate,
)

HORIZON = 100_000

# The rewards of the worse and the better arm, as (value, how many in 1,000), and the upper bound.
PROBLEMS = {
    "Bernoulli 0.4, 0.5": ({0: 600, 1: 400}, {0: 500, 1: 500}, 1),
    "Sure 0.05, Bernoulli 0.1": ({0.05: 1000}, {0: 900, 1: 100}, 1),
    "Sure 0.05; 0.04 with a 2% chance of 1": ({0.05: 1000}, {0.04: 980, 1: 20}, 1),
    "4, 5 or 6 with means 5.0, 5.2": ({4: 300, 5: 400, 6: 300}, {4: 200, 5: 400, 6: 400}, 500),
    "Revenue that is 99% zeros": ({0: 990, 20: 7, 100: 3}, {0: 990, 20: 5, 100: 5}, 100),
}


class KnownVariance(Policy):
    """Gaussian Thompson sampling."""

    sd: float = 1.0

    def increments(self, rewards):
        return [(0, 1.0), (1, rewards)]

    def posterior(self, totals):
        count = totals[:, 0] + 1e-6
        return totals[:, 1] / count, self.sd / jnp.sqrt(count)

    def draw(self, noise, posterior, contexts):
        return posterior[0] + posterior[1] * noise.normal((self.num_arms, len(noise)))


def show(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def mean_and_error(values, digits=0):
    return f"{values.mean():,.{digits}f} ± {values.std() / np.sqrt(len(values)):,.{digits}f}"


def count_stuck(run, best):
    return (run.pulls[:, 1, best] - run.pulls[:, 0, best] < 0.05 * HORIZON / 2).sum()


def clicks_of(name, rates, runs):
    """The policy that knows the prior has the beta with the rates' own mean and variance."""
    mean, size = rates.mean(), len(rates)
    priors = "learnt", "flat", (mean, mean * (1 - mean) / rates.var() - 1)
    earned = (
        simulate(
            0,
            Thompson(size, prior=prior),
            Bernoulli(rates),
            HORIZON,
            runs,
            batch_size=100,
            record=1,
        ).reward
        for prior in priors
    )
    show(name, *map(mean_and_error, earned), f"{HORIZON * mean:,.0f}")


def catalogues(item_rates=None):
    show("Problem", "Learnt", "Flat", "Knows the prior", "Uniform")
    show("---", *["--:"] * 4)
    rng = np.random.default_rng(0)
    clicks_of("Clicks: 1,000 items near 1.5%", rng.beta(2, 130, 1000), 4)
    if item_rates is not None:
        clicks_of(f"Clicks: {len(item_rates)} logged items", item_rates, 48)

    # One visit in 20 ends in a lognormal purchase, whose typical size differs between arms.
    purchases = rng.lognormal(3, 1, 2000) * (np.arange(2000) % 20 == 0)
    revenue = np.outer(np.linspace(0.5, 1.5, 10), purchases)
    world = Logged(np.repeat(np.arange(10), 2000), revenue.ravel())
    policies = (
        *(Thompson(10, (0, 1e5), prior=p) for p in ("learnt", "flat")),
        KnownVariance(10, revenue.std()),
    )
    runs = (
        simulate(0, policy, world, HORIZON, 100, batch_size=100, record=1) for policy in policies
    )
    uniform = HORIZON * (revenue[-1].mean() - revenue.mean())
    show(
        "Regret: revenue with a bound of 100,000",
        *(mean_and_error(r.regret) for r in runs),
        f"{uniform:,.0f}",
    )

    rates = np.append(np.full(9, 0.004), 0.012)

    def rare(key, step):
        return Outcome(jax.random.uniform(key) < rates, rates, np.ones(1))

    policies = Linear(10, 1), Linear(10, 1, prior="flat"), Linear(10, 1, noise_scale=0.07)
    runs = (
        simulate(0, policy, rare, HORIZON, 100, batch_size=100, record=2) for policy in policies
    )
    cells = (f"{mean_and_error(run.regret[:, 1])}; {count_stuck(run, 9)} stuck" for run in runs)
    show("Regret: `Linear`, nine arms at 0.4% and one at 1.2%", *cells, f"{HORIZON * 0.0072:,.0f}")


def two_arms(runs=500):
    show("Arms", "Learnt", "Flat", "Ratio", "Stuck runs: learnt; flat")
    show("---", *["--:"] * 4)
    for name, (worse, better, high) in PROBLEMS.items():
        rewards = [np.repeat(list(arm), list(arm.values())) for arm in (worse, better)]
        world = Logged(np.repeat([0, 1], 1000), np.concatenate(rewards))
        both = [
            simulate(0, Thompson(2, (0, high), prior=prior), world, HORIZON, runs, record=2)
            for prior in ("learnt", "flat")
        ]
        a, b = (run.regret[:, -1] for run in both)
        stuck = "; ".join(str(count_stuck(run, 1)) for run in both)
        show(name, mean_and_error(a, 1), mean_and_error(b, 1), f"{a.mean() / b.mean():.2f}", stuck)


def churn():
    """Table 1 of Chapelle and Li (2011), whose policy has the flat prior."""
    show("Feedback every", "Learnt", "Flat", "Chapelle and Li")
    show(*["--:"] * 4)
    for batch_size, published in (100, 11_550), (1000, 59_256):
        runs = (
            simulate(
                0,
                Thompson(10, prior=prior),
                Churn(10, 0.001),
                1e6,
                20,
                batch_size=batch_size,
                record=1,
            )
            for prior in ("learnt", "flat")
        )
        show(f"{batch_size:,}", *(mean_and_error(run.regret) for run in runs), f"{published:,}")


def own_log(key, rates, floor):
    """Of 50 batches of 100 decisions."""
    policy, rng, rows = Thompson(len(rates), floor=floor), np.random.default_rng(key), []
    state = policy.init()
    for batch in range(50):
        arms, propensities = map(np.asarray, policy.choose(50 * key + batch, state, 100))
        rows.append((arms, rng.random(100) < rates[arms], propensities))
        state = policy.update(state, *rows[-1][:2])
    return map(np.concatenate, zip(*rows, strict=True))


def evaluation(logs=400):
    """How often the self-normalised interval covers, on the policy's own log."""
    show(
        "Click rates", "Floor", "Target", "Called reliable", "Of those, cover", "Reliable but miss"
    )
    show("---", "--:", "---", *["--:"] * 3)
    for rates, floor in ([0.3, 0.4, 0.5], 0), ([0.04, 0.05, 0.06], 0), ([0.3, 0.4, 0.5], 0.1):
        outcomes = {"Uniform": [], "Worst arm": []}
        for key in range(logs):
            arms, clicks, logged = own_log(key, np.array(rates), floor)
            targets = (1 / 3, np.mean(rates)), (arms == 0, rates[0])
            for own, (target, truth) in zip(outcomes.values(), targets, strict=True):
                with warnings.catch_warnings(action="ignore"):
                    result = evaluate(key, clicks, logged, target, 1000)
                    low, high = result.self_normalised.interval()
                own.append((result.reliable, result.reliable and low <= truth <= high))
        for name, own in outcomes.items():
            reliable, cover = np.mean(own, 0)
            among = f"{cover / reliable:.0%}" if reliable else "-"
            show(str(rates)[1:-1], floor, name, f"{reliable:.0%}", among, f"{reliable - cover:.1%}")


def main(data):
    """``data`` may hold obd_men_random.csv, a log from ZOZO's Open Bandit Dataset."""
    rates = None
    if data is not None and (logs := list(data.rglob("obd_men_random.csv"))):
        log = np.genfromtxt(logs[0], delimiter=",", names=True)
        items = log["item_id"].astype(int)
        rates = np.bincount(items, log["click"]) / np.bincount(items)
    catalogues(rates)
    for table in two_arms, churn, evaluation:
        print()
        table()
