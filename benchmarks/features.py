"""Policies with features, beside bayesianbandits and Vowpal Wabbit."""

import time

import bayesianbandits as bb
import numpy as np
import vowpalwabbit
from scipy import sparse

import jaxboot as jb
from benchmarks.race import Peer, header, race
from jaxboot._cli.timing import duration

NUM_ITEMS, NUM_LIVE, NUM_OFFERED, NUM_FEATURES = 1000, 500, 50, 8
NUM_BATCHES, BATCH_SIZE = 100, 2000
BASE_RATE, SLOPE, OFFSET = 0.01, 0.003, 0.002


def linear(num_arms=1000, size=64, calls=200):
    rng = np.random.default_rng(0)
    contexts, rewards = rng.normal(size=(100 * num_arms, size)), rng.normal(size=100 * num_arms)
    policy, arms = jb.bandits.Linear(num_arms, size), np.arange(len(rewards)) % num_arms
    state = policy.update(policy.init(), arms, rewards, contexts=contexts)
    # The peer holds only the 50 arms on offer, so it pays nothing to pick them out.
    own = [bb.Arm(i, learner=bb.NormalInverseGammaRegressor()) for i in range(NUM_OFFERED)]
    agent, offer = bb.ContextualAgent(own, bb.ThompsonSampling()), np.arange(NUM_OFFERED)
    for arm in offer:
        agent.select_for_update(arm).update(contexts[arms == arm], rewards[arms == arm])

    def our_updates(state=state):
        for row in range(calls):
            state = policy.update(state, offer[row % 50], rewards[row], contexts=contexts[row])
        return state

    def their_updates():
        for row in range(calls):
            agent.select_for_update(row % 50).update(contexts[row, None], rewards[row, None])

    def our_turns(state=state):
        for row in range(calls):
            state = policy.update(state, row % 50, rewards[row], contexts=contexts[row])
            policy.choose(row, state, candidates=offer, contexts=contexts[row])

    def their_turns():
        for row in range(calls):
            agent.select_for_update(row % 50).update(contexts[row, None], rewards[row, None])
            agent.pull(contexts[row, None])

    race(
        "`Linear`, 1,000 arms and 64 features: one request among 50",
        lambda: [policy.choose(0, state, candidates=offer, contexts=x) for x in contexts[:calls]],
        {"bayesianbandits": Peer(lambda: [agent.pull(x[None]) for x in contexts[:calls]])},
        calls=calls,
    )
    race("One update", our_updates, {"bayesianbandits": Peer(their_updates)}, calls=calls)
    peers = {"bayesianbandits": Peer(their_turns)}
    race("One update and then one request", our_turns, peers, calls=calls)


def batches(seed):
    """Give each batch's candidates, features and click rates. All items are replaced in a run."""
    rng = np.random.default_rng(seed)
    traits, offsets = rng.normal(size=(NUM_ITEMS, NUM_FEATURES)), rng.normal(0, OFFSET, NUM_ITEMS)
    slopes = rng.normal(size=NUM_FEATURES)
    slopes *= SLOPE / np.linalg.norm(slopes)
    for batch in range(NUM_BATCHES):
        oldest = batch * (NUM_ITEMS - NUM_LIVE) // NUM_BATCHES
        items = oldest + rng.random((BATCH_SIZE, NUM_LIVE)).argpartition(50)[:, :NUM_OFFERED]
        features = rng.normal(size=(BATCH_SIZE, 1, NUM_FEATURES)) * traits[items]
        yield items, features, np.clip(BASE_RATE + features @ slopes + offsets[items], 0, 1)


class Ours:
    def __init__(self, propensities=True):
        self.propensities = propensities
        self.policy = jb.bandits.Hybrid(NUM_ITEMS, NUM_FEATURES)
        self.state, self.count = self.policy.init(), 0

    def prepare(self, items, features):
        return items, features

    def choose(self, items, features):
        self.count += 1
        arms, _ = self.policy.choose(
            self.count,
            self.state,
            candidates=items,
            features=features,
            propensities=self.propensities,
        )
        return (items == np.asarray(arms)[:, None]).argmax(1)

    def update(self, places, clicks, items, features):
        shown = np.arange(len(places)), places
        self.state = self.policy.update(self.state, items[shown], clicks, features=features[shown])


class BayesianBandits:
    """Its shared learner on a sparse design, told the true noise and about the true prior."""

    def __init__(self):
        self.learner = bb.NormalRegressor(OFFSET**-2, 1 / BASE_RATE, sparse=True, random_state=0)

    def prepare(self, items, features):
        rows = np.arange(items.size)
        own = sparse.csr_array((np.ones(items.size), (rows, items.ravel())), (len(rows), NUM_ITEMS))
        dense = np.column_stack([np.full(len(rows), 10.0), features.reshape(len(rows), -1)])
        design = sparse.hstack([dense, own], "csr")
        return design, design.tocsc()

    def choose(self, by_row, by_column):
        return self.learner.sample(by_column).reshape(-1, NUM_OFFERED).argmax(1)

    def update(self, places, clicks, by_row, by_column):
        shown = by_row[NUM_OFFERED * np.arange(len(places)) + places]
        self.learner.partial_fit(shown.tocsc(), clicks.astype(float))


class VowpalWabbit:
    def __init__(self, options):
        self.workspace = vowpalwabbit.Workspace(f"--cb_explore_adf --quiet {options}")
        self.rng = np.random.default_rng(0)

    def prepare(self, items, features):
        line = "|i %d |f " + " ".join(f"{j}:%.3f" for j in range(NUM_FEATURES))
        rows = np.concatenate([items[..., None], features], -1).tolist()
        return ([[line % tuple(row) for row in offer] for offer in rows],)

    def choose(self, offers):
        self.chances = np.array([self.workspace.predict(offer) for offer in offers])
        ends = self.chances.cumsum(1)
        return (ends > ends[:, -1:] * self.rng.random((len(offers), 1))).argmax(1)

    def update(self, places, clicks, offers):
        for offer, place, click, chances in zip(offers, places, clicks, self.chances, strict=True):
            offer[place] = f"0:{-int(click)}:{chances[place]} {offer[place]}"
            self.workspace.learn(offer)


def play(agent, seed):
    """Return the median seconds a decision, and the share of an oracle's gain over chance.

    Putting the features into the form that the agent takes is not timed.
    """
    rng, times, gained, possible = np.random.default_rng([seed, 1]), [], 0, 0
    for items, features, rates in batches(seed):
        inputs, uniforms = agent.prepare(items, features), rng.random(BATCH_SIZE)
        start = time.perf_counter()
        places = agent.choose(*inputs)
        earned = rates[np.arange(BATCH_SIZE), places]
        agent.update(places, uniforms < earned, *inputs)
        times.append(time.perf_counter() - start)
        gained += (earned - rates.mean(1)).sum()
        possible += (rates.max(1) - rates.mean(1)).sum()
    return np.median(times) / BATCH_SIZE, gained / possible


def main():
    header()
    linear()
    print("\n| Policy | A decision and its update | Of an oracle's gain |\n|---|--:|--:|")
    for name, make, seeds in (
        ("`Hybrid`", Ours, 3),
        ("`Hybrid`, with no propensities", lambda: Ours(propensities=False), 3),
        ("bayesianbandits", BayesianBandits, 3),
        ("Vowpal Wabbit", lambda: VowpalWabbit("--epsilon 0.05 -l 0.002"), 1),
    ):
        seconds, share = np.mean([play(make(), seed) for seed in range(seeds)], 0)
        print(f"| {name} | {duration(seconds)} | {share:.0%} |", flush=True)
