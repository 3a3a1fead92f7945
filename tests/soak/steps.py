"""Runs the simulation for a million steps, on every core."""

import argparse
import gc
import itertools
import os
import random
import time
from functools import partial
from multiprocessing import Pool

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.simulation.machine import Machine

BATCH = settings(
    max_examples=50,
    stateful_step_count=200,
    deadline=None,
    database=None,
    # Shrinking a run of this length takes many minutes, and gains little.
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


def work(first_seed, steps):
    # Each run makes millions of short-lived objects, and the usual pace of collections costs much time.
    gc.set_threshold(50_000)
    for number in itertools.count(first_seed):
        try:
            run_state_machine_as_test(seed(number)(lambda: Machine()), settings=BATCH)
        except BaseException as error:
            error.add_note(
                f"Repeat it with: python -m tests.soak.steps --workers 1 --steps 1 --seed {number}"
            )
            raise
        print(f"Seed {number} held: {Machine.steps:,} of this worker's {steps:,.0f} steps", flush=True)
        if Machine.steps >= steps:
            return Machine.steps
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    began, workers = time.monotonic(), arguments.workers
    print(f"Simulating {arguments.steps:,} steps from seed {arguments.seed}", flush=True)
    # The first failure ends the run, whichever worker meets it.
    with Pool(workers) as pool:
        seeds = [arguments.seed + 10**6 * worker for worker in range(workers)]
        done = sum(pool.imap_unordered(partial(work, steps=arguments.steps / workers), seeds))
    print(f"{done:,} steps in {time.monotonic() - began:.0f} s, and every assertion held")


if __name__ == "__main__":
    main()
