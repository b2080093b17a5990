"""Compares the tokens a second of snugfit and other trainers.

All train the same adapter on the same tokens in the same order, each in a process of its own. Each peer runs once, and
then snugfit and the fastest peer take turns. The plain loop and TRL run in this environment, and the others in the one
that --peer names. Memory is read from /proc, so this needs Linux.

Speed is the tokens in the rows, divided by the time spent in training steps. Rows are sorted by length within a step,
and every trainer uses fused AdamW. A short trial picks each peer's fastest micro-batch size, up to --trial-rows.
benchmarks/peers/settings.py has their other settings. In fp32 the first losses agree within 2e-5, except that of
Axolotl, which averages the mean losses of its micro-batches.

For the figures in docs/benchmarks.md, the peers were installed beside torch 2.13.0 as follows, and named with --peer
NAME=PYTHON:
- Unsloth: unsloth==2026.10.9 and unsloth_zoo==2026.10.9, with the CPU build of torch and without torchvision. With the
  CUDA build and unsloth_zoo 2026.12.13, it is slower on MBPP and its least memory is nine times as large.
- LLaMA-Factory: llamafactory==0.9.5 and torchvision 0.28.0. It needs the CUDA build of torch. It is given a model
  config that says fp32, or it would emulate bf16.
- Axolotl: axolotl==0.19.0. Its LoRA kernels for attention are on. The one for the MLP needs Triton, and is off.

That table joins several runs, and each line compares a peer with snugfit's turns in the same run. Each trainer had two
threads, and a step had 16 rows, or 4 long ones. snugfit took 2,048 tokens or one row in a pass, and on the long rows it
recomputed 6 or 9 of the 30 layers. The peers took one row at a time, with these exceptions: on MBPP, LLaMA-Factory took
4, and Unsloth and the plain loop that reuses freed memory took 2; on the tool calls, the plain loop took 2. To let a
peer reuse freed memory as snugfit does, set MALLOC_MMAP_MAX_=0 and a MALLOC_TRIM_THRESHOLD_ of 100 GB.

The ceiling is the speed of a trainer that did only the necessary operations, at the rate of a large matmul that is
timed before and after each run. They are the matmuls of the model and the adapter, the output layer on supervised
tokens, and attention between tokens that can see each other. That matmul reached about 170 GFLOP/s, and snugfit reached
111 on MBPP, 99 on the tool calls and 102 on the long rows.
"""

import sys
import tempfile
from argparse import Namespace
from statistics import median
from typing import Any

from transformers import AutoConfig

import snugfit
from benchmarks.peers.settings import FASTEST, FASTEST_RECOMPUTING, Settings
from benchmarks.sft.matmuls import matmul_rates, needed_operations
from benchmarks.sft.options import parse_with_peers, timing_parser
from benchmarks.sft.running import Result, RunError, describe, print_table, recipe_keys, run_driver, run_snugfit, say


def main() -> None:
    parser = timing_parser(__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--trial-rows", type=int, default=8, help="rows on which each of a peer's settings is tried")
    parser.add_argument(
        "--recompute",
        action="store_true",
        help="the peers use gradient checkpointing, and snugfit is limited to the fastest one's peak memory",
    )
    parser.add_argument("--peer-precision", choices=["fp32", "bf16"], help="if the peers' best is not --precision")
    parser.add_argument("--also", action="append", default=[], metavar="KEY=VALUE", help="run snugfit with this too")
    options = parse_with_peers(parser)

    keys, size = recipe_keys(options, options.data, f"train.steps={options.steps}"), options.batch_size
    prepared = snugfit.prepare(snugfit.load_recipe(overrides=keys))
    rows = [prepared.train[index] for index in range(min(len(prepared.train), options.steps * size))]
    if len(rows) < options.steps * size or any(len(row) > 1 for row in rows):
        sys.exit(f"{options.data} needs {options.steps * size} rows of one sample each. Lower --steps.")
    steps = [[row[0] for row in rows[at : at + size]] for at in range(0, len(rows), size)]
    lengths = [len(row[0]) for row in rows]
    say(f"{len(rows)} rows, {sum(lengths):,} tokens, {max(lengths):,} in the longest")
    config = AutoConfig.from_pretrained(options.model)
    # The operations can be counted only for a dense model with attention in every layer.
    is_dense = not hasattr(config, "num_experts") and "linear_attention" not in (
        getattr(config, "layer_types", None) or ()
    )
    operations = sum(needed_operations(config, options.rank, samples) for samples in steps if is_dense)

    runs: dict[str, list[Result]] = {}
    failures: dict[str, RunError] = {}
    with tempfile.TemporaryDirectory() as folder:
        prepared.dump(folder)
        job = {"rows": f"{folder}/train.jsonl", "steps": options.steps, "measures_memory": False}
        for name in options.pythons:
            try:
                settings = _fastest_settings(options, name, job)
                say(f"run of {name}")
                runs[name] = run_driver(options, name, job, [settings])
            except RunError as error:
                failures[name] = error

        rival = max(runs, key=lambda name: runs[name][0]["speed"], default=None)
        if rival and options.recompute:
            keys.append(f"hardware.memory={runs[rival][0]['peak']}")
            say(f"snugfit is held to the peak of {rival}: {keys[-1]}")
        for turn in range(options.repeats):
            say(f"turn {turn + 1} of {options.repeats}")
            name = rival
            try:
                if rival and turn:
                    runs[rival] += run_driver(options, rival, job, [runs[rival][0]["settings"]])
                name = "snugfit"
                result = _run_between_rates(options, keys, operations)
                runs.setdefault("snugfit", []).append(result)
                for key in options.also:
                    runs.setdefault(f"snugfit, {key}", []).append(run_snugfit(options, [*keys, key]))
            except RunError as error:
                failures[name] = error
                break
    _report(runs, failures, rival)


def _fastest_settings(options: Namespace, name: str, job: dict[str, Any]) -> Settings:
    rows = min(options.trial_rows, options.batch_size)
    candidates = [
        settings
        for settings in (FASTEST_RECOMPUTING if options.recompute else FASTEST)[name]
        if rows % settings["micro_batch"] == options.batch_size % settings["micro_batch"] == 0
    ]
    if len(candidates) == 1:
        return candidates[0]
    say(f"trial of {name}")
    trials = run_driver(options, name, job | {"trial_rows": rows}, candidates)
    return max(trials, key=lambda trial: trial["speed"])["settings"]


def _run_between_rates(options: Namespace, keys: list[str], operations: int) -> Result:
    """Runs snugfit. A shared machine's speed drifts, so its matmul rate is measured both before and after."""
    if not operations:
        return run_snugfit(options, keys) | {"shares": {}}
    before = matmul_rates(options.precision, options.threads)
    result = run_snugfit(options, keys)
    after = matmul_rates(options.precision, options.threads)
    reached = operations / sum(result["step_seconds"])
    rates = {library: median(before[library] + after[library]) for library in before}
    against = ", ".join(f"{library} {rate / 1e9:.1f}" for library, rate in rates.items())
    say(f"snugfit: {reached / 1e9:.1f} GFLOP/s on {operations / 1e12:.3f} TFLOP that are needed; {against}")
    return result | {"shares": {library: reached / rate for library, rate in rates.items()}}


def _report(runs: dict[str, list[Result]], failures: dict[str, RunError], rival: str | None) -> None:
    speeds = {name: median(run["speed"] for run in results) for name, results in runs.items()}
    rows = [
        [
            name,
            f"{speeds[name]:,.0f}",
            ", ".join(f"{run['speed']:.0f}" for run in runs[name]),
            f"{speeds['snugfit'] / speeds[name]:.2f}" if "snugfit" in runs else "",
            f"{max(run['peak'] for run in runs[name]) / 2**30:.2f} GiB",
            f"{runs[name][0]['first_loss']:.5f}",
            describe(runs[name][0]["settings"]),
        ]
        for name in sorted(runs, key=speeds.__getitem__, reverse=True)
    ]
    header = ["Trainer", "Tokens/s", "Each run", "snugfit's ratio", "Peak memory", "First loss", "Settings"]
    print_table(header, rows, failures)
    ours = runs.get("snugfit", [])
    if ours and rival:
        ratios = [f"{own['speed'] / other['speed']:.2f}" for own, other in zip(ours, runs[rival], strict=False)]
        print(f"Ratio to {rival} in each turn: {', '.join(ratios)}")
    for library in ours[0]["shares"] if ours else ():
        shares = [run["shares"][library] for run in ours]
        print(f"Share of {library}'s rate: {median(shares):.1%} ({', '.join(f'{share:.1%}' for share in shares)})")
        if rival:
            ceiling = median(run["speed"] / run["shares"][library] for run in ours) / speeds[rival]
            print(f"With every necessary operation at that rate, and no other work, the ratio would be {ceiling:.2f}")
