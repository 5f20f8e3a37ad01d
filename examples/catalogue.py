"""A threaded server for a changing catalogue, with snapshots, late clicks and a restart."""

import itertools
import queue
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import jaxboot as jb

rng = np.random.default_rng(0)
RATES = {f"item {i}": rate for i, rate in enumerate(rng.beta(2, 60, 260))}
ATTENTION = np.array([1.0, 0.8, 0.6])  # the chance that each place on the page is seen
ITEMS = list(RATES)


class Server:
    """Any thread may ask for a page. One thread at a time learns, and swaps the snapshot."""

    def __init__(self, policy, state, first_key):
        self.policy, self.state = policy, state
        self.keys, self.lock = itertools.count(first_key), threading.Lock()
        self.views, self.clicks = queue.SimpleQueue(), queue.SimpleQueue()
        self.snapshot = policy.snapshot(next(self.keys), state)

    def page(self, candidates):
        decision = self.snapshot.choose(next(self.keys), candidates=candidates, slate_size=3)
        self.views.put(decision.name)
        return decision

    def learn(self, items):
        with self.lock:
            # The clicks are taken first, so that each one's view is counted before it.
            clicks, views = (
                [log.get() for _ in range(log.qsize())] for log in (self.clicks, self.views)
            )
            policy, state = self.policy.with_arms(self.state, items)
            if views:
                state = policy.update(state, np.array(views), 0, position_weights=ATTENTION)
            if clicks:
                state = policy.update(state, clicks, 1, replaces=0)
            self.policy, self.state = policy, state
            self.snapshot = policy.snapshot(next(self.keys), state)


def serve_a_day(server, day):
    """Each day ten items arrive and ten leave. A click is reported an hour after its view."""
    items, late, total = ITEMS[10 * day : 10 * day + 200], [], 0
    server.learn(items)
    for _ in range(6):
        offers = [rng.choice(items, rng.integers(20, 60), replace=False) for _ in range(500)]
        with ThreadPoolExecutor(4) as threads:
            shown = np.array([page.name for page in threads.map(server.page, offers)])
        for item in late:
            server.clicks.put(item)
        late = shown[rng.random(shown.shape) < np.vectorize(RATES.get)(shown) * ATTENTION]
        total += len(late)
        server.learn(items)
    for item in late:
        server.clicks.put(item)
    server.learn(items)
    print(f"Day {day}: {total / 3000:.3f} clicks a page")


with tempfile.TemporaryDirectory() as folder:
    path, policy = Path(folder, "state.npz"), jb.bandits.Thompson(ITEMS[:200])
    server = Server(policy, policy.init(), first_key=0)
    for day in range(3):
        serve_a_day(server, day)
    server.policy.save(path, server.state)

    # After a restart, keys go on from where they were, so that none is used twice.
    policy = jb.bandits.Thompson(jb.bandits.saved_arms(path))
    server = Server(policy, policy.load(path), first_key=next(server.keys))
    for day in range(3, 6):
        serve_a_day(server, day)

print(server.policy.summary(0, server.state).to_pandas().nlargest(3, "mean"))
