"""Run the test functions and classes of a task's tests in pytest, and collect their failures."""

import asyncio
import importlib
import inspect
import os
import sys
import unittest
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from answer_module import came_from_answer

Failure = tuple[str, str]  # a verdict's status and its feedback
# No file that the answer could write is read: neither a configuration nor a conftest.py.
_OPTIONS = ["-q", "-c", os.devnull, "--noconftest", "-p", "no:cacheprovider", "--import-mode=importlib", "--maxfail=2"]
_OPTIONS += ["--assert=plain", "--tb=no", "-o", "python_classes=*"]


class PytestSession:
    """A pytest plugin that runs a task's test functions and collects their failures.

    Create it before the answer runs. It patches the runners of pytest and unittest, so that failures also count when
    the tests call a runner themselves. `tests` is the module in which the task's test code runs, and `names` are the
    test functions and classes in it. `failure_of` turns an exception into a status and feedback.
    """

    def __init__(
        self, tests: ModuleType, names: list[str], failure_of: Callable[[BaseException, str], Failure]
    ) -> None:
        self._tests, self._names, self._failure_of = tests, names, failure_of
        self._file = Path(str(tests.__file__))
        self._failures: list[Failure] = []
        self._passed = 0
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        self._file.touch()  # pytest finds the module among those imported already, so its file can stay empty.
        self._has_conftest = self._file.with_name("conftest.py").exists()
        self._pytest_main, pytest.main = pytest.main, self._run_for_tests
        unittest.main = partial(unittest.main, module=tests, argv=["tests"], exit=False)  # type: ignore[assignment]
        run_suite = unittest.TextTestRunner.run

        def run_and_check(runner: Any, suite: Any) -> Any:
            result = run_suite(runner, suite)
            self._failures += [("failed", f"{test}\n{_last_lines(text)}") for test, text in result.failures]
            self._failures += [("error", f"{test}\n{_last_lines(text)}") for test, text in result.errors]
            return result

        unittest.TextTestRunner.run = run_and_check  # type: ignore[method-assign,assignment]

    def run(self) -> list[Failure]:
        """Run the task's test functions and classes in pytest, and return their failures.

        If the test code has already called `pytest.main` or `unittest.main` itself, and a test failed there, those
        failures are returned instead.
        """
        if self._names and not self._failures:
            plugins = [self, importlib.import_module("conftest")] if self._has_conftest else [self]
            folders = [f"--{option}={self._file.parent}" for option in ("rootdir", "confcutdir")]
            status = self._pytest_main([*_OPTIONS, *folders, str(self._file)], plugins)
            if not self._failures and (status != pytest.ExitCode.OK or not self._passed):
                return [("grader_error", "pytest ran none of the tests to its end.")]
        return self._failures

    def _run_for_tests(self, args: Any = None, plugins: Any = None) -> int:
        """Replace `pytest.main` for test code that calls it, so that failures count even if it ignores them."""
        words = [str(word) for word in args or ()]
        others = [word for word in words if Path(word.partition("::")[0]).exists() and word != str(self._file)]
        if self._names and not others:
            return 0  # It would run this very module, which `run` does once the statements have finished.
        status = self._pytest_main([*words, "-p", "no:cacheprovider"], [*(plugins or ()), self])
        if status != pytest.ExitCode.OK and not self._failures:
            self._failures.append(("error", f"pytest ended with {status!r}."))
        if self._failures:
            raise pytest.fail.Exception(self._failures[0][1])
        return status

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str) -> list | None:
        # The answer's own functions may have names such as `test_prime`.
        is_foreign = isinstance(collector, pytest.Module) and collector.obj is self._tests and name not in self._names
        return [] if is_foreign else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool:
        """Call a test function. Unlike pytest alone, this awaits an async test, and fails one that returns False."""
        wanted = inspect.signature(pyfuncitem.obj).parameters
        result = pyfuncitem.obj(**{name: value for name, value in pyfuncitem.funcargs.items() if name in wanted})
        if (asyncio.run(result) if inspect.iscoroutine(result) else result) is False:
            raise AssertionError("The test returned False.")
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
        raised = call.excinfo
        report = yield
        error = (raised or call.excinfo).value if raised or call.excinfo else None
        if isinstance(error, pytest.FixtureLookupError):
            self._failures.append(
                ("grader_error", f"{item.name} needs the fixture `{error.argname}`, which is not defined.")
            )
        elif report.failed:
            self._failures.append(self._failure_of(error, item.name) if error else ("failed", f"{item.name} failed."))
        elif report.skipped and error and _is_skip(error) and _raised_by_answer(error):
            self._failures.append(("failed", f"The answer makes pytest skip {item.name}."))
        self._passed += report.passed and report.when == "call"
        return report

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._failures.append(("error", _last_lines(str(report.longrepr))))


def _is_skip(error: BaseException) -> bool:
    return isinstance(error, pytest.skip.Exception | pytest.xfail.Exception | unittest.SkipTest)


def _raised_by_answer(error: BaseException) -> bool:
    # pytest replaces unittest's SkipTest with an exception of its own, and the first is lost but for its context.
    causes = [error, error.__context__, sys.exc_info()[1]]
    return any(cause and came_from_answer(cause) for cause in causes)


def _last_lines(text: str) -> str:
    return "\n".join(text.strip().split("\n")[-3:])
