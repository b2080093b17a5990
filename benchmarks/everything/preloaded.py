"""The process that the Python cases are forked from imports this, so that no case pays for the libraries."""

import gc

from benchmarks import internals
from benchmarks.everything import floors, plain_runs, trl_runs  # noqa: F401

internals.import_commands()
gc.freeze()  # Otherwise a collection would copy every page that a case shares with this process.


def run_command(words: list[str]) -> None:
    if code := internals.run_command(words):
        raise RuntimeError(f"The command's exit code is {code}.")


def peer_precision() -> str:
    return internals.find_device(on_cpu=True).fastest_precision
