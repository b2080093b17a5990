import compileall
import gc
import hashlib
import json
import os
import shutil
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache, partial

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# Tiny models gain nothing from threads, and the test workers would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Each test has a cache of its own, and timings taken beside other tests would give it any precision and library.
os.environ["SNUGFIT_MEASURE_CPU"] = "0"

import jinja2
import pytest
import torch
import typer
from runs import follow_recipe
from tiny import save_tiny_model

import snugfit
from snugfit.cli.main import main
from snugfit.tasks import sandbox
from snugfit.tasks.isolation import INSIDE, Bubblewrap
from snugfit.training import preflight

# Older versions of transformers would call its Triton kernels on a CPU, in the stock models that tests compare with.
if not torch.cuda.is_available():
    sys.modules["fla"] = None

# At Python's default of 700, a tenth of the time goes into looking for garbage.
gc.set_threshold(50_000)

# Each of these gives the same result every time, and hundreds of tests would wait for it: peft compiles the template
# of a model card whenever it saves an adapter, and typer builds the parser for every command.
jinja2.Environment.compile = lru_cache(maxsize=32)(jinja2.Environment.compile)
typer.main.get_command = lru_cache(maxsize=1)(typer.main.get_command)


def pytest_addoption(parser):
    parser.addoption("--most-cases", type=int, metavar="N", help="run at most N cases of each parametrized test")


@pytest.hookimpl(trylast=True)  # -m and -k choose first.
def pytest_collection_modifyitems(config, items):
    if (most := config.getoption("--most-cases")) is None:
        return
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    # Evenly spaced cases could all share one value of a parameter. Hashes spread them, alike in every run.
    ordered = (sorted(some, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest()) for some in cases.values())
    left_out = {item for some in ordered for item in some[most:]}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_sessionstart():
    # pip does this when it installs a wheel. A sandbox cannot write the result, so each one would compile them again.
    compileall.compile_dir(INSIDE, quiet=2)


def pytest_collection_finish():
    gc.freeze()  # Otherwise every collection scans the libraries' millions of objects.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")


@pytest.fixture(autouse=True, scope="module")
def _frozen_imports():
    """Libraries import much only when it is first used, and later collections need not scan that either."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / ".snugfit-cache"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny Llama. Tests must not change it."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def some_plan(tiny_model):
    keys = "hardware.gpu=cpu data.max_length=64 fit.micro_batch_tokens=256 fit.recompute_layers=0"
    return snugfit.plan(snugfit.load_recipe(overrides=[f"model={tiny_model}", *keys.split()]), rows=12)


@pytest.fixture
def unplanned(some_plan, monkeypatch, _own_folders):
    """Runs in this process take their settings from the recipe, without the planner."""
    monkeypatch.setattr(preflight, "make_plan", partial(follow_recipe, some_plan))


@pytest.fixture
def no_isolation(monkeypatch):
    """The machine seems to have no way to isolate a program."""
    monkeypatch.setattr(sandbox, "candidates", lambda _: [Bubblewrap(program="false")])
    sandbox._working_isolation.cache_clear()
    yield
    sandbox._working_isolation.cache_clear()


@pytest.fixture(scope="module")
def once(tmp_path_factory):
    """Gives a test the folder `name`, which `make` writes for the module's first such test. The others get a copy."""
    kept = tmp_path_factory.mktemp("once")

    def give(name, make):
        if (kept / name).exists():
            shutil.copytree(kept / name, name)
        else:
            make()
            shutil.copytree(name, kept / name)

    return give


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run the command in this process, which saves importing torch again."""

    def run(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        return Outcome(code, *capsys.readouterr())

    return run
