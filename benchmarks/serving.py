"""A live request path: snapshots, threads, and requests among candidates."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
from mabwiser.mab import MAB, LearningPolicy

import jaxboot as jb
from benchmarks.race import Peer, header, peak_mib, race
from jaxboot._cli.timing import duration, seconds

rng = np.random.default_rng(0)
REQUESTS = 500


def catalogue(num_arms):
    views = rng.integers(10, 2000, num_arms)
    clicks = rng.binomial(views, rng.beta(2, 100, num_arms))
    policy, arms = jb.bandits.Thompson(num_arms), np.arange(num_arms)
    state = policy.update(policy.init(), arms, 1, frequencies=clicks)
    return policy, policy.update(state, arms, 0, frequencies=views - clicks), clicks, views


def requests(num_arms):
    policy, state, clicks, views = catalogue(num_arms)
    snapshot, wins, losses = policy.snapshot(0, state), clicks + 1.0, views - clicks + 1.0
    offers = [rng.choice(num_arms, 50, replace=False) for _ in range(REQUESTS)]

    def ours():
        for number, offer in enumerate(offers):
            snapshot.choose(number, candidates=offer)

    def theirs():
        for offer in offers:
            offer[rng.beta(wins[offer], losses[offer]).argmax()]

    work = f"One request from a snapshot, 50 of {num_arms:,} arms, with its propensity"
    race(work, ours, {"NumPy's betas, with none": Peer(theirs)}, calls=REQUESTS)
    peak, snapshot = peak_mib(), None
    taken = min(
        seconds(partial(policy.snapshot, 1, state)) for _ in range(5 if num_arms < 1e5 else 1)
    )
    print(f"| Taking that snapshot; the peak memory | {duration(taken)}; {peak:,.0f} MiB | | | | |")


def decide_and_learn():
    policy, state, clicks, _ = catalogue(10)
    mab = MAB(list(range(10)), LearningPolicy.ThompsonSampling())
    mab.fit(np.arange(10), clicks > 0)

    def ours(state=state):
        for number in range(REQUESTS):
            if number % 100 == 0:
                snapshot = policy.snapshot(number, state)
            state = policy.update(state, snapshot.choose(number).arm, 0)

    def theirs():
        for _ in range(REQUESTS):
            mab.partial_fit([mab.predict()], [0])

    work = "One decision and update, 10 arms, with a new snapshot every 100"
    race(work, ours, {"MABWiser": Peer(theirs)}, calls=REQUESTS)


def eager_requests():
    for num_arms in 1000, 1_000_000:
        policy, state, *_ = catalogue(num_arms)
        offer = rng.choice(num_arms, 50, replace=False)
        choose = partial(policy.choose, 0, state, candidates=offer)
        first, warm = seconds(choose), min(seconds(choose) for _ in range(20))
        update = min(seconds(partial(learn_from, policy, state, offer)) for _ in range(3)) / 1000
        work = f"`choose` among 50 of {num_arms:,} arms; an update with 50 rewards"
        print(f"| {work} | {duration(warm)}; {duration(update)} | {first:.1f} s | | | |")


def learn_from(policy, state, arms):
    for _ in range(1000):
        state = policy.update(state, arms, 0)
    return state


def under_load():
    """Four threads serve, while a fifth learns and takes a snapshot five times a second."""
    policy, state, *_ = catalogue(1000)
    live, is_done, compiled = [policy.snapshot(0, state)], threading.Event(), []
    offers = [rng.choice(1000, rng.integers(5, 200), replace=False) for _ in range(10_000)]

    def learn(state=state):
        for number in itertools.takewhile(lambda _: not is_done.wait(0.2), itertools.count()):
            state = policy.update(state, offers[number], 0)
            live[0] = policy.snapshot(number, state)

    def serve(number):
        time.sleep(0.001)  # as a server waits for its next request
        start = time.perf_counter()
        live[0].choose(number, candidates=offers[number])
        return time.perf_counter() - start

    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event)
    )
    with ThreadPoolExecutor(1) as learner, ThreadPoolExecutor(4) as servers:
        learning = learner.submit(learn)
        times = list(servers.map(serve, range(10_000)))
        is_done.set()
        learning.result()
    count = sum(event.endswith("backend_compile_duration") for event in compiled)
    median, tail = map(duration, np.quantile(times, [0.5, 0.99]))
    work = "10,000 requests of 5 to 200 from 4 threads: the median; the 99th percentile"
    print(f"| {work} | {median}; {tail} | {count} compilations | | | |")


def main():
    header()
    eager_requests()
    for num_arms in 1000, 1_000_000:
        requests(num_arms)
    decide_and_learn()
    under_load()
