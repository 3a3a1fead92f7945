"""The same clients, through the same faults, behind lbservice, nginx and two HAProxy configurations."""

import argparse
import re
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks import common, faults, misleading_faults
from benchmarks.scene import BALANCERS, Scene
from tests.support.namespace import private_network
from tests.support.released import COMMITS, unpack_release

FAULTS = faults.FAULTS | misleading_faults.FAULTS
MEASURES = faults.MEASURES | misleading_faults.MEASURES
ALONE = faults.ALONE | misleading_faults.ALONE


def play(fault, balancer, release):
    with private_network() as network, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        env = unpack_release(Path(folder, "release"), release) if release else None
        try:
            return FAULTS[fault][0](Scene(stack, Path(folder), network, balancer, env))
        except Exception as error:
            error.add_note(f"{fault}, with {balancer}")
            raise


def shown(values):
    texts = [
        "never" if v == faults.NEVER else f"{v:.2f}".removesuffix("0") if isinstance(v, float) else str(v)
        for v in ((min(values), max(values)) if values else ())
    ]
    return " to ".join(dict.fromkeys(texts))


def run():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="only the faults whose names match this")
    parser.add_argument("--misleading", action="store_true", help="only those of misleading_faults.py")
    parser.add_argument("--release", choices=list(COMMITS)[-1:], help="run this one in place of today's code")
    parser.add_argument("--alone", action="store_true", help="without the peers")
    parser.add_argument("--at-once", type=int, default=6, help="how many plays share the machine")
    arguments = parser.parse_args()
    balancers = BALANCERS[:1] if arguments.alone else BALANCERS
    offered = misleading_faults.FAULTS if arguments.misleading else FAULTS
    wanted = [fault for fault in offered if re.search(arguments.only, fault)]
    if not wanted:
        parser.error(f"no fault's name matches {arguments.only}")
    plays = [(fault, balancer) for _ in range(arguments.rounds) for fault in wanted for balancer in balancers]
    print(f"{common.hardware()}; the range of {arguments.rounds} rounds", flush=True)
    results = defaultdict(list)
    for is_alone, at_once in ((False, arguments.at_once), (True, 1)):
        with private_network(), ProcessPoolExecutor(at_once, max_tasks_per_child=1) as pool:
            chosen = [
                (fault, balancer) for fault, balancer in plays if (FAULTS[fault][0] in ALONE) == is_alone
            ]
            running = [pool.submit(play, *each, arguments.release) for each in chosen]
            for (fault, balancer), result in zip(chosen, running, strict=True):
                for measure, value in result.result().items():
                    results[fault, measure, balancer].append(value)
    rows, missed = [], []
    for fault in wanted:
        for number, (measure, limit) in enumerate(FAULTS[fault][1].items()):
            cells = [shown(results[fault, measure, balancer]) for balancer in balancers]
            rows.append(["" if number else fault, MEASURES[measure], "" if limit is None else limit, *cells])
            if limit is not None and max(results[fault, measure, "lbservice"]) > limit:
                missed.append(f"{fault}: {MEASURES[measure]}")
    ours = f"lbservice {arguments.release}" if arguments.release else "lbservice"
    common.print_table(["Fault", "Measure", "Our limit", ours, *balancers[1:]], rows)
    return f"{ours} missed its limit in: {'; '.join(missed)}" if missed else 0


if __name__ == "__main__":
    common.main(run)
