"""Interleaved timing, and the peak memory of a fresh process."""

import collections
import functools
import random
import statistics
import subprocess
import sys
import time

from e2e import harness

# The exports that are timed against the stock one.
VARIANTS = {"Default": {}, "Portable": {"target": "portable"}, "Exact": {"exact": True}}
LOADS = 7


def interleaved(runs, rounds, before=lambda: None):
    """The seconds of each run in each round.

    The order is shuffled, since a run finds the caches as the one before it left them.
    """
    names, order = list(runs), random.Random(0)
    times = {name: [] for name in names}
    for round_number in range(-1, rounds):
        for name in order.sample(names, len(names)):
            before()
            start = time.perf_counter()
            runs[name]()
            if round_number >= 0:  # The first round warms up.
                times[name].append(time.perf_counter() - start)
    return times


def quartiles(times, name):
    """Of the ratios to stock within each round."""
    ratios = [ours / stock for ours, stock in zip(times[name], times["Stock"], strict=True)]
    return statistics.quantiles(ratios, n=4)


def ratio(times, name):
    low, median, high = quartiles(times, name)
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def milliseconds(times, name):
    return f"{statistics.median(times[name]) * 1000:.3g}"


def runner(program, args, provider="CPUExecutionProvider"):
    session = harness.open_session(program.model_proto.SerializeToString(), provider, "on")
    return functools.partial(session.run, None, harness.feeds(session, args))


def over_loads(programs, args, rounds, others=None):
    """The times of `interleaved`, with the rounds shared among several loads of each program.

    One session can stay a tenth slower than another of the same file, however often it runs.
    """
    names, order = list(programs), random.Random(0)
    times = collections.defaultdict(list)
    for _ in range(LOADS):
        runs = {name: runner(programs[name], args) for name in order.sample(names, len(names))}
        for name, seconds in interleaved(runs | (others or {}), rounds // LOADS).items():
            times[name] += seconds
    return dict(times)


def peak_megabytes(code, *arguments):
    """Run Python code in a process of its own. Gives its peak resident memory and its output."""
    # VmHWM, since getrusage would count what the parent held when it forked.
    report = "\nprint(next(l for l in open('/proc/self/status') if 'VmHWM' in l).split()[1])"
    command = [sys.executable, "-c", code + report, *map(str, arguments)]
    *output, peak = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.splitlines()
    return int(peak) / 1024, output
