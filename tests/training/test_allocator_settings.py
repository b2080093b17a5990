"""A run has expandable segments whatever its process did before, and leaves the card's allocator as it found it."""

import os
import sys

import pytest
from runs import train

from snugfit.training import memory_cap

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="expandable segments need Linux")
VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


@pytest.fixture
def switches(monkeypatch):
    for variable in VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(memory_cap, "set_expandable_segments", (made := []).append)
    return made


def test_a_run_switches_the_allocator_itself_and_lifts_its_cap(tiny_model, switches, monkeypatch, unplanned):
    lift = memory_cap.MemoryCap.lift
    monkeypatch.setattr(memory_cap.MemoryCap, "lift", lambda cap: (lift(cap), switches.append("lifted")))
    train(tiny_model, "train.steps=1")
    assert switches == [True, "lifted", False]


def test_the_setting_reaches_other_processes_and_ends_with_a_failure(switches):
    with pytest.raises(KeyError), memory_cap.expandable_segments():
        with memory_cap.expandable_segments():
            assert os.environ["PYTORCH_ALLOC_CONF"] == "expandable_segments:True"
        assert switches == [True]
        raise KeyError
    assert switches == [True, False] and "PYTORCH_ALLOC_CONF" not in os.environ


@pytest.mark.parametrize("variable", VARIABLES)
def test_the_users_own_setting_is_left_alone(variable, switches, monkeypatch):
    monkeypatch.setenv(variable, "max_split_size_mb:64")
    with memory_cap.expandable_segments():
        assert os.environ[variable] == "max_split_size_mb:64"
    assert switches == []
