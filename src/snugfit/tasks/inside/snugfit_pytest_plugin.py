"""A plugin that pytest loads when a task's `command` runs pytest in the sandbox.

If the environment variable SNUGFIT_ANSWER is set, the plugin prints a secret token to confirm that the tests finished
without cheating. If SNUGFIT_COVERAGE is set, it records the functions that each test called. The project's own
interpreter may load this, so it keeps to Python 3.9 and pytest 7.
"""

import json
import math
import os
import signal
import sys
import threading
import unittest
import zlib
from collections import defaultdict
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import pytest
from cheating import AnswerLines, Watch, report

_SCRATCH = Path.cwd()
_MOST_CASES = 24


def pytest_configure(config: Any) -> None:
    # The variables are removed, so that a pytest which the tests themselves start is left alone.
    if answer := os.environ.pop("SNUGFIT_ANSWER", None):
        config.pluginmanager.register(_Witness(**json.loads(answer)))
    if coverage := os.environ.pop("SNUGFIT_COVERAGE", None):
        config.pluginmanager.register(_Coverage(**json.loads(coverage)))


class _Witness:
    """A pytest plugin that proves that the tests ran, by printing a secret `token` when they start and end.

    It prints the token at the end, with the number of passes, only if some test passed, and the answer neither skipped
    a test nor interfered with one.
    """

    def __init__(self, token: str, lines: dict[str, list[int]]) -> None:
        self._token, self._lines = token, AnswerLines(lines)
        self._watch = Watch(self._lines.defines, ["math"])
        report(f"{token} started")
        self._passed, self._finding = 0, ""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
        raised = call.excinfo
        result = (yield).get_result()
        self._passed += result.passed and result.when == "call"
        if raised and raised.errisinstance((pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)):
            places = [(entry.frame.code.raw, entry.lineno + 1) for entry in raised.traceback]
            if any(self._lines.holds(*place) for place in places):
                self._finding = f"The answer makes pytest skip {item.name}."

    def pytest_keyboard_interrupt(self) -> None:
        self._finding = "The tests were stopped before their end."  # `pytest.exit` can end them with any status.

    def pytest_unconfigure(self) -> None:
        finding = self._finding or self._watch.finding() or ("" if self._passed else "No test passed.")
        report(finding or f"{self._token} ended{self._passed}")


class _Coverage:
    """A pytest plugin that records how long each test took, and which of the project's functions it called.

    It adds a line to `tests.jsonl` in `folder` for each test, and ends the session once a file `stop` appears there. A
    test that takes over `most_seconds` is interrupted, and fails.
    """

    def __init__(self, folder: str, most_seconds: float) -> None:
        self._records = os.open(Path(folder, "tests.jsonl"), os.O_WRONLY | os.O_APPEND)
        self._stop, self._most_seconds = Path(folder, "stop"), most_seconds
        self._called: set[CodeType] = set()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        """Keep a spread of each test's cases, and mix the files, so that a stopped suite has still seen much."""
        cases = defaultdict(list)
        for item in items:
            cases[item.nodeid.partition("[")[0]].append(item)
        kept = [item for same in cases.values() for item in same[:: math.ceil(len(same) / _MOST_CASES)]]
        items[:] = sorted(kept, key=lambda item: zlib.crc32(item.nodeid.partition("::")[0].encode()))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Any:
        yield
        if self._stop.exists():
            item.session.shouldstop = "Enough tests have run."

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Any:
        self._called = set()
        signal.signal(signal.SIGALRM, lambda *_: pytest.fail("The test is too slow for a task."))
        signal.setitimer(signal.ITIMER_REAL, self._most_seconds, 1)
        threading.settrace(self._note_call)
        sys.settrace(self._note_call)
        yield
        sys.settrace(None)
        signal.setitimer(signal.ITIMER_REAL, 0)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call":
            own = [code for code in list(self._called) if code.co_filename.startswith(f"{_SCRATCH}/")]
            calls = [(code.co_filename.removeprefix(f"{_SCRATCH}/"), code.co_firstlineno) for code in own]
            record = {"id": report.nodeid, "passed": report.passed, "seconds": report.duration, "calls": calls}
            os.write(self._records, f"{json.dumps(record)}\n".encode())

    def _note_call(self, frame: FrameType, _event: str, _argument: Any) -> None:
        self._called.add(frame.f_code)
