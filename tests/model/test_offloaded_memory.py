"""Offloaded activations use the same host memory in every pass."""

import gc
import weakref

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracle import gap, gradients, make_learner, random_ids, sample

from snugfit.model.offloading import stores
from snugfit.model.offloading.activations import OffloadedInputs
from snugfit.step import learner as learner_module

BLOCK = 1000


@pytest.fixture
def blocks(monkeypatch):
    """Weak references to the blocks of host memory that have been made."""
    made = []

    class Watched(stores.HostStore):
        def __init__(self, size):
            super().__init__(size)
            made.append(weakref.ref(self))

    monkeypatch.setattr(stores, "BLOCK_BYTES", BLOCK)
    monkeypatch.setattr(stores, "HostStore", Watched)
    return made


@settings(deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 3 * BLOCK)), max_size=20))
def test_stores_that_are_in_use_never_overlap(blocks, replacements):
    pool, held = stores.HostPool(), {}
    for slot, size in replacements:
        held.pop(slot, None)
        held[slot] = pool.new_store(size), torch.randint(256, (size,), dtype=torch.uint8)
        for start, end in ((size // 3, size), (0, size // 3)):
            held[slot][0].write(start, held[slot][1][start:end])
        for store, expected in held.values():
            store.read_into(0, actual := torch.empty_like(expected))
            assert actual.equal(expected)


def test_passes_of_any_length_share_the_memory_of_the_longest(tiny_model, blocks, monkeypatch):
    monkeypatch.setattr(learner_module, "OffloadedInputs", lambda bus, _: OffloadedInputs(bus, on_disk=False))
    learner, plain = make_learner(tiny_model, recompute_layers=2, offload=True), make_learner(tiny_model)
    needed = 2 * 100 * learner.policy.core.config.hidden_size * 4
    for length in (100, 37, 100, 64, 99):
        for one in (learner, plain):
            one.compute_gradients([sample(random_ids(length, length), 20)])
        assert gap(gradients(learner.policy.model), gradients(plain.policy.model)) < 1e-6
        assert 0.98 * needed <= len(blocks) * BLOCK < needed + BLOCK
        learner._checkpointing = None  # A change in the number of recomputed layers does this.
    del learner, one
    gc.collect()
    assert not any(block() for block in blocks)
