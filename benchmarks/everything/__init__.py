"""Times every command and objective beside a peer or a floor, and lists the ratios, worst first.

Each case has a small and a large input, and runs once in each of two ways:

- On the command line, the time is that of a new process. The peer's time is its work, plus a new process that imports
  only the libraries which the peer needs.
- In Python, both sides have imported their libraries before the clock starts. `init`, `collect`, `tasks`, `report` and
  `check` have no public function, so their command is called inside the process.

A peer does the same job with TRL, transformers, peft or the tokenizer alone, at this CPU's fastest precision. A floor
does only the part of the job that no program could leave out, so a ratio of 1 is out of reach. Training includes
loading the model and saving the adapter. Except in the cached case, every run tokenizes its data anew.

`push` and `launch` are left out because they need a service. `check` runs one of its cases, since all take minutes.
Everything runs on the CPU. The inputs are sized for a whole run of under 12 minutes on two cores, so start-up is a
large part of every figure, and sft.speed and objectives.grpo_speed are the measures of a long run. Each row goes to
standard error when it is ready, and the sorted table goes to standard output at the end.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.command import new_parser
from benchmarks.everything import commands, objectives
from benchmarks.everything.inputs import DATA_FILES, Inputs
from benchmarks.everything.table import HEADER, Result, table
from benchmarks.everything.timing import Timer, warm_up

CASES = commands.CASES | objectives.CASES
SIZES = ("small", "large")
_QUIET = ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "TRL_EXPERIMENTAL_SILENCE")


def chosen(words: list[str]) -> list[tuple[str, str]]:
    """Returns the cases and sizes that the words of `--only` select. With no word of a kind, all are selected."""
    names = [name for name in CASES if set(name.split()) & set(words)] or list(CASES)
    sizes = [size for size in SIZES if size in words] or SIZES
    return [(name, size) for size in sizes for name in names]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with {', '.join(DATA_FILES)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model of Llama's family")
    words = [*dict.fromkeys(word for name in CASES for word in name.split()), *SIZES]
    parser.add_argument("--only", nargs="+", choices=words, default=[], metavar="WORD", help=", ".join(words))
    options = parser.parse_args()
    if missing := [name for name in DATA_FILES if not (options.data / name).is_file()]:
        parser.error(f"{options.data} lacks {', '.join(missing)}.")

    started, results = time.perf_counter(), list[Result]()
    model = str(Path(options.model).absolute()) if Path(options.model).is_dir() else options.model
    with tempfile.TemporaryDirectory(prefix="snugfit-everything-") as scratch:
        inputs = Inputs(model, options.data.absolute(), Path(scratch))
        # The cases run in folders of their own.
        paths = (str(Path(path).absolute()) for path in os.environ["PYTHONPATH"].split(os.pathsep))
        os.environ.update(dict.fromkeys(_QUIET, "1"), PYTHONPATH=os.pathsep.join(paths), CUDA_VISIBLE_DEVICES="")
        os.environ["SNUGFIT_CACHE"] = str(inputs.folder / "cache")
        warm_up(inputs)
        os.environ["HF_HUB_OFFLINE"] = "1"  # The model has been fetched, and the network is not to be timed.
        timer = Timer(inputs.folder)
        print(HEADER, file=sys.stderr)
        for name, size in chosen(options.only):
            for result in timer.results(name, size, CASES[name](inputs, size == "large")):
                results.append(result)
                print(result.row(), file=sys.stderr, flush=True)
    print(
        f"\n{table(results)}\n\n{options.model}, {os.cpu_count()} cores, {time.perf_counter() - started:.0f} s in all."
    )
    if any(result.ratio is None for result in results):
        sys.exit("Some cases failed. Their errors are above the table.")
