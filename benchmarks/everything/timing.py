"""Runs the three sides of a case, each in a process and a folder of its own, and times them."""

import json
import multiprocessing
import os
import pkgutil
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.everything.case import PRECISION_VARIABLE, RECIPE, Call, Case
from benchmarks.everything.inputs import Inputs
from benchmarks.everything.table import Result

_PRELOADED, _LOG = "benchmarks.everything.preloaded", "output.log"


def warm_up(inputs: Inputs) -> None:
    """Trains `inputs.run`. That also fetches the model, and lets snugfit measure the CPU, which it does only once."""
    recipe = inputs.training("first", inputs.answers(1), {"output": str(inputs.run)})
    (inputs.folder / RECIPE).write_text(json.dumps(recipe), encoding="utf-8")
    try:
        _time_process(inputs.folder, "-m", "snugfit", "train", RECIPE)
    except subprocess.CalledProcessError:
        sys.exit((inputs.folder / _LOG).read_text(encoding="utf-8"))


class Timer:
    def __init__(self, folder: Path) -> None:
        self._folder, self._context = folder, multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([_PRELOADED])
        self._import_seconds = cache(lambda statement: _time_process(folder, "-c", statement))
        self._precision = self._in_fork(folder, Call(f"{_PRELOADED}:peer_precision"))[1]
        print(f"The peers run in {self._precision}.", file=sys.stderr)

    def results(self, name: str, size: str, case: Case) -> Iterator[Result]:
        words = list(map(str, case.words))
        python = case.python or Call(f"{_PRELOADED}:run_command", words)

        def forked(call: Call) -> float | None:
            return self._attempt(case, lambda folder: self._in_fork(folder, call, self._precision)[0])

        if case.setup and forked(case.setup) is None:
            yield Result(name, "setup", size, None, case.peer.name, None)
            return
        described, peer = f"{size}: {case.input}", forked(case.peer.work)
        yield Result(name, "Python", described, forked(python), case.peer.name, peer)
        seconds = self._attempt(case, lambda folder: _time_process(folder, "-m", "snugfit", *words))
        with_imports = peer and peer + self._import_seconds(case.peer.imports)
        yield Result(name, "command", described, seconds, case.peer.name, with_imports)

    def _attempt(self, case: Case, timed: Callable[[Path], float]) -> float | None:
        """Returns the seconds that `timed` gives for a new folder. If it fails, this prints why and returns None."""
        for name in () if case.keeps_tokens else ("data", "tokenizers"):
            shutil.rmtree(Path(os.environ["SNUGFIT_CACHE"], name), ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            Path(folder, RECIPE).write_text(json.dumps(case.recipe), encoding="utf-8")
            Path(folder, _LOG).touch()
            try:
                return timed(Path(folder))
            except Exception as error:  # The other cases may still work.
                printed = Path(folder, _LOG).read_text(encoding="utf-8", errors="replace")[-1500:]
                print(printed, error.__cause__ or error, sep="\n", file=sys.stderr)
                return None

    def _in_fork(self, folder: Path, call: Call, precision: str = "") -> tuple[float, Any]:
        with ProcessPoolExecutor(1, self._context) as process:
            return process.submit(_time_call, folder, call, precision).result()


def _time_call(folder: Path, call: Call, precision: str) -> tuple[float, str | None]:
    """Returns the seconds that the call takes in this process, and its result if that is text."""
    os.environ[PRECISION_VARIABLE] = precision
    os.chdir(folder)
    with Path(_LOG).open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    function, started = pkgutil.resolve_name(call.function), time.perf_counter()
    result = function(*call.arguments, **call.options)
    return time.perf_counter() - started, result if isinstance(result, str) else None


def _time_process(folder: Path, *arguments: str) -> float:
    with (folder / _LOG).open("w") as log:
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], cwd=folder, stdout=log, stderr=log, check=True)
        return time.perf_counter() - started
