"""Training speed, memory and launch time: snugfit against a plain loop, TRL, Unsloth, LLaMA-Factory and Axolotl.

    python benchmarks/training.py speed DATA.jsonl --steps 3 --peer unsloth=/path/to/its/python
    python benchmarks/training.py speed LONG_ROWS.jsonl --recompute --batch-size 2
    python benchmarks/training.py memory
    python benchmarks/training.py launch DATA.jsonl
    python benchmarks/training.py profile DATA.jsonl

All train the same adapter on the same tokens in the same order, each in a process of its own. The plain loop and TRL
run in this environment, and the others in that of `--peer`. Memory is read from /proc, so this needs Linux.
"""

import argparse
import sys
from pathlib import Path

from training_launch import measure_launch
from training_memory import measure_memory
from training_profile import measure_profile
from training_settings import FASTEST
from training_speed import measure_speed


def parse() -> argparse.Namespace:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    common.add_argument("--rank", type=int, default=16)
    common.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    common.add_argument("--threads", type=int, default=2)
    common.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a key of snugfit's recipe")

    timed = argparse.ArgumentParser(add_help=False)
    timed.add_argument("data", type=Path)
    timed.add_argument("--batch-size", type=int, default=16)
    timed.add_argument("--repeats", type=int, default=3, help="compare the medians of this many turns")

    peers = argparse.ArgumentParser(add_help=False)
    peers.add_argument("--peer", action="append", default=[], metavar="NAME=PYTHON", help=", ".join(FASTEST))
    peers.add_argument("--skip", action="append", default=[], choices=FASTEST, help="leave this peer out")
    peers.add_argument("--peer-set", action="append", default=[], metavar="NAME.KEY=JSON", help="a peer's own setting")

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measures = parser.add_subparsers(required=True)
    speed = measures.add_parser("speed", parents=[common, timed, peers], help="tokens a second in steps")
    speed.add_argument("--steps", type=int, default=3)
    speed.add_argument("--trial-rows", type=int, default=8, help="rows on which each of a peer's settings is tried")
    speed.add_argument("--recompute", action="store_true", help="peers recompute; snugfit gets the fastest's memory")
    speed.set_defaults(measure=measure_speed)
    memory = measures.add_parser("memory", parents=[common, peers], help="the least above the weights, for one row")
    memory.add_argument("--tokens", type=int, default=4096)
    memory.set_defaults(measure=measure_memory, batch_size=1)
    launch = measures.add_parser("launch", parents=[common, timed], help="seconds to the first step, against TRL")
    launch.set_defaults(measure=measure_launch)
    profile = measures.add_parser("profile", parents=[common, timed], help="where snugfit's time goes, on a CPU")
    profile.set_defaults(measure=measure_profile)

    options = parser.parse_args()
    if "peer" in options:
        pythons = {"plain_loop": sys.executable, "trl": sys.executable}
        for name, _, python in (given.partition("=") for given in options.peer):
            if name not in FASTEST or not Path(python).is_file():
                parser.error(f"--peer {name}={python}: give one of {', '.join(FASTEST)}, and the path of its python")
            pythons[name] = str(Path(python).absolute())
        options.pythons = {name: python for name, python in pythons.items() if name not in options.skip}
    return options


if __name__ == "__main__":
    chosen = parse()
    chosen.measure(chosen)
