"""Run a project's tests in the sandbox, to learn which of its functions each one calls."""

import json
import re
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugfit.console import ProgressNotes, note
from snugfit.errors import InputError
from snugfit.evaluating.project_settings import Pytest
from snugfit.tasks.commands import COMMAND_LIMITS, run_among
from snugfit.tasks.outcomes import printed, sandbox_failure
from snugfit.tasks.sandbox import Outcome, Sandbox

Function = tuple[str, int]  # a file's name, and the first line of a function in it
# Every answer waits for its tests, so only the first few of them may be slow.
_MOST_TESTS, _FIRST_TESTS = 12, 2
_MOST_SECONDS, _QUICK_SECONDS = 5, 1
# A suite that ends within this time runs whole, so that the same seed gives the same tasks.
_SECONDS_BEFORE_STOPPING = 30


def unknown_options(outcome: Outcome) -> list[str]:
    """Return the options that pytest has refused to start with."""
    refusal = re.search(r"error: unrecognized arguments: (.*)", outcome.stderr)
    return refusal[1].split() if refusal else []


class Suite:
    """The tests of the project in the folder `copy`, and what they have called so far."""

    def __init__(self, sandbox: Sandbox, copy: Path, pytest: Pytest, wanted: set[Function]) -> None:
        self.pytest = pytest
        self._sandbox, self._copy, self._wanted = sandbox, copy, wanted
        self._passed: list[dict[str, Any]] = []
        self._called: set[Function] = set()
        self._ran = 0

    def run(self, seconds: float, enough: int) -> None:
        """Run the tests for at most `seconds`. A long suite stops once it has called `enough` wanted functions."""
        note(f"Running the project's tests for at most {seconds:.0f} s, to see which functions each one calls.")
        outcome = self._run_once(seconds, enough)
        if unknown := unknown_options(outcome):
            note(f"The project's pytest options {' '.join(unknown)} are left out, since their plugin is not installed.")
            self.pytest = self.pytest.without(unknown)
            outcome = self._run_once(seconds, enough)
        if not self._passed:
            failure = sandbox_failure(outcome, replace(COMMAND_LIMITS, seconds=seconds), "The suite")
            raise InputError(
                f"No test of the project passes in the sandbox, which has no network, with "
                f"{self.pytest.python or 'the Python of snugfit'}. Name an interpreter that has pytest and what the "
                f"tests need with --python, or use --kind completion. {failure.feedback if failure else ''}"
                f"pytest printed:\n{printed(outcome)}"
            )
        note(f"{len(self._passed)} of {self._ran} tests passed, and called {len(self._called)} suitable functions.")

    def tests_by_function(self) -> dict[Function, list[str]]:
        """Map each function to a few quick tests that call it and pass."""
        chosen: dict[Function, list[str]] = defaultdict(list)
        seconds: dict[Function, float] = defaultdict(float)
        # A test that calls few functions is most likely about those.
        for test in sorted(self._passed, key=lambda test: (len(test["calls"]), test["id"])):
            for function in {(file, line) for file, line in test["calls"]}:
                budget = _MOST_SECONDS if len(chosen[function]) < _FIRST_TESTS else _QUICK_SECONDS
                if len(chosen[function]) < _MOST_TESTS and seconds[function] + test["seconds"] < budget:
                    chosen[function].append(test["id"])
                    seconds[function] += test["seconds"]
        return chosen

    def _run_once(self, seconds: float, enough: int) -> Outcome:
        """Run pytest, and read its records as it writes them. They outlast a suite that crashes or is stopped."""
        command = self.pytest.command("--continue-on-collection-errors", *self.pytest.paths)
        limits, progress, began = replace(COMMAND_LIMITS, seconds=seconds), ProgressNotes(), time.monotonic()
        with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(1) as pool:
            folder = Path(name).resolve()
            (folder / "tests.jsonl").touch()
            settings = {"SNUGFIT_COVERAGE": json.dumps({"folder": str(folder), "most_seconds": _MOST_SECONDS})}
            with (folder / "tests.jsonl").open("rb") as records:
                running = pool.submit(run_among, self._sandbox, self._copy, command, limits, settings, writable=folder)
                unread, is_done = b"", False
                try:
                    while not is_done:
                        is_done = bool(wait([running], timeout=0.5).done)
                        *lines, unread = (unread + records.read()).split(b"\n")
                        self._record(lines)
                        progress.update(f"Ran {self._ran} tests, which called {len(self._called)} suitable functions")
                        elapsed = time.monotonic() - began
                        if elapsed > seconds or (elapsed > _SECONDS_BEFORE_STOPPING and len(self._called) >= enough):
                            (folder / "stop").touch()
                except BaseException:
                    self._sandbox.close()  # The pool would otherwise wait for the whole suite.
                    raise
            return running.result()

    def _record(self, lines: list[bytes]) -> None:
        for test in map(json.loads, lines):
            self._ran += 1
            if test["passed"]:
                self._passed.append(test)
                self._called |= {(file, line) for file, line in test["calls"]} & self._wanted
