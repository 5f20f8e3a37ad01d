"""Times jaxboot beside its peers, and prints the rows of a Markdown table."""

import resource
import sys
from collections.abc import Callable
from typing import NamedTuple

from jaxboot._cli.timing import duration, seconds, time_together


class Peer(NamedTuple):
    run: Callable[[], object]
    share: float = 1  # of the work, for a peer that is too slow to be given all of it


def fastest(make_run, settings):
    """The run of whichever setting suits the peer best on this machine."""
    runs = [make_run(setting) for setting in settings]
    if len(runs) == 1:
        return runs[0]
    return min(runs, key=lambda run: min(seconds(run) for _ in range(2)))


def header():
    print("| Work | jaxboot | First call | Peer | Peer's time | Ratio |")
    print("|---|--:|--:|---|--:|--:|")


def race(work, ours, peers, rounds=7, calls=1):
    """``calls`` is how many times each run repeats work that is too short to time alone."""
    timings = time_together({"": ours} | {name: peer.run for name, peer in peers.items()}, rounds)
    own = timings[""]
    start = f"| {work} | {duration(own.median / calls)} | {own.first:.1f} s "
    for name, peer in peers.items():
        theirs = timings[name].median / peer.share
        ratio = theirs / own.median
        digits = 1 if ratio >= 0.2 else 3
        print(f"{start}| {name} | {duration(theirs / calls)} | {ratio:.{digits}f}x |", flush=True)
        start = "| | | "


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )
