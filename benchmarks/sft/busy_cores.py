"""Times a step on a CPU while other programs keep some of its cores busy.

Each count of --spins is a value of GOMP_SPINCOUNT: how long a thread of torch's polls for work before it sleeps.
OpenMP reads that when torch loads, so each count runs in a process of its own, and the counts take turns.
"""

import json
import os
import subprocess
import sys
import time
from argparse import SUPPRESS, Namespace
from collections import defaultdict
from statistics import median

import snugfit
from benchmarks.command import same_benchmark
from benchmarks.internals import Learner, Sample, cpu_learner
from benchmarks.sft.options import timing_parser
from benchmarks.sft.running import environment, print_table, recipe_keys, say


def main() -> None:
    parser = timing_parser(__doc__)
    parser.add_argument("--spins", nargs="+", default=["300000", "1000"])
    parser.add_argument("--busy", nargs="+", type=int, default=[0, 1, 2], help="how many other programs are running")
    parser.add_argument("--child", action="store_true", help=SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(time_steps(options)))
        return
    turns = defaultdict(list)
    for _ in range(options.repeats):
        for spins in options.spins:
            variables = environment(options) | {"GOMP_SPINCOUNT": spins}
            printed = subprocess.check_output(same_benchmark(*sys.argv[1:], "--child"), env=variables, text=True)
            turns[spins].append(json.loads(printed.splitlines()[-1]))
            say(f"{spins} spins: {[round(seconds, 2) for seconds in turns[spins][-1]]}")
    rows = [[spins, *(f"{median(times):.1f}" for times in zip(*turns[spins], strict=True))] for spins in options.spins]
    print_table(["Spins", *(f"Seconds with {count} busy" for count in options.busy)], rows, {})


def time_steps(options: Namespace) -> list[float]:
    recipe = snugfit.load_recipe(overrides=recipe_keys(options, options.data, "hardware.gpu=cpu"))
    rows = snugfit.prepare(recipe).train
    samples = [sample for index in range(options.batch_size) for sample in rows[index]]
    learner = cpu_learner(recipe, compiled=False)
    learner.compute_gradients(samples)
    return [time_step(learner, samples, count) for count in options.busy]


def time_step(learner: Learner, samples: list[Sample], busy: int) -> float:
    # Each loop ends by itself if this process is killed.
    loop = [sys.executable, "-c", f"import os\nwhile os.getppid() == {os.getpid()}: pass"]
    others = [subprocess.Popen(loop) for _ in range(busy)]
    try:
        started = time.perf_counter()
        learner.compute_gradients(samples)
        return time.perf_counter() - started
    finally:
        for other in others:
            other.kill()
            other.wait()
