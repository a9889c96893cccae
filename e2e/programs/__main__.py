"""Judge many fresh random programs, print each failure at its smallest, and write the totals."""

import argparse
import collections
import concurrent.futures
import dataclasses
import logging
import random
import sys

from e2e import harness, pages
from e2e.programs import generator
from e2e.programs.judge import OUTCOMES, judge


def judged(program):
    """The outcome, and for a failure the program less every line that it can do without."""
    harness.speed_up_exports()
    logging.disable(logging.CRITICAL)
    outcome = judge(program)
    for line in (
        program.lines[::-1] if outcome[0] not in ("right", "raises", "not captured") else ()
    ):
        shorter = dataclasses.replace(
            program, lines=tuple(each for each in program.lines if each != line)
        )
        if generator.runs(shorter) and (again := judge(shorter))[0] == outcome[0]:
            program, outcome = shorter, again
    return program, *outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--count", type=int, default=1000, help="how many torch.export is to capture"
    )
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    arguments = parser.parse_args()
    source, counts = random.Random(arguments.seed), collections.Counter()
    with concurrent.futures.ProcessPoolExecutor() as pool:
        while missing := arguments.count - counts.total() + counts["not captured"]:
            batch = [generator.build(source.choice) for _ in range(missing)]
            for program, outcome, reason in pool.map(judged, batch):
                counts[outcome] += 1
                if outcome not in ("right", "not captured"):
                    print(f"{outcome}: {program}\n    {reason}", flush=True)
    text = pages.table(
        [*map(str.capitalize, OUTCOMES), "Seed"],
        [[*map(counts.__getitem__, OUTCOMES), arguments.seed]],
    )
    print(text) if arguments.count < 1000 else pages.write_section(
        "conformance.md", "programs", text
    )
    is_too_many = (
        counts["refused"] > arguments.count / 100 or counts["raises"] > arguments.count / 50
    )
    return counts["wrong"] or counts["changed"] or counts["no model"] or is_too_many


if __name__ == "__main__":
    sys.exit(bool(main()))
