"""The same clients, through the same faults, behind lbservice, nginx and two HAProxy configurations."""

import argparse
import re
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks import common
from benchmarks.faults import FAULTS, HEAVY, MEASURES, NEVER
from benchmarks.scene import BALANCERS, Scene
from tests.support.namespace import private_network


def play(fault, balancer):
    with private_network() as network, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        try:
            return FAULTS[fault][0](Scene(stack, Path(folder), network, balancer))
        except Exception as error:
            error.add_note(f"{fault}, with {balancer}")
            raise


def shown(values):
    texts = [
        "never" if v == NEVER else f"{v:.2f}".removesuffix("0") if isinstance(v, float) else str(v)
        for v in (min(values), max(values))
    ]
    return " to ".join(dict.fromkeys(texts))


def run():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="only the faults whose names match this")
    parser.add_argument("--alone", action="store_true", help="without the peers")
    parser.add_argument("--at-once", type=int, default=6, help="how many plays share the machine")
    arguments = parser.parse_args()
    balancers = BALANCERS[:1] if arguments.alone else BALANCERS
    faults = [fault for fault in FAULTS if re.search(arguments.only, fault)]
    plays = [(fault, balancer) for _ in range(arguments.rounds) for fault in faults for balancer in balancers]
    print(f"{common.hardware()}; the range of {arguments.rounds} rounds", flush=True)
    results = defaultdict(list)
    for is_heavy, at_once in ((False, arguments.at_once), (True, 1)):
        with private_network(), ProcessPoolExecutor(at_once, max_tasks_per_child=1) as pool:
            chosen = [
                (fault, balancer) for fault, balancer in plays if (FAULTS[fault][0] in HEAVY) == is_heavy
            ]
            for (fault, balancer), result in [(each, pool.submit(play, *each)) for each in chosen]:
                for measure, value in result.result().items():
                    results[fault, measure, balancer].append(value)
    rows, missed = [], []
    for fault in faults:
        for number, (measure, limit) in enumerate(FAULTS[fault][1].items()):
            cells = [shown(results[fault, measure, balancer]) for balancer in balancers]
            rows.append(["" if number else fault, MEASURES[measure], "" if limit is None else limit, *cells])
            if limit is not None and max(results[fault, measure, "lbservice"]) > limit:
                missed.append(f"{fault}: {MEASURES[measure]}")
    common.print_table(["Fault", "Measure", "Our limit", *balancers], rows)
    return f"lbservice missed its limit in: {'; '.join(missed)}" if missed else 0


if __name__ == "__main__":
    common.main(run)
