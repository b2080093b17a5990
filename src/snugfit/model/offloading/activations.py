"""Offloading the inputs that gradient checkpointing saves, and fetching them for the backward pass."""

import weakref

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from snugfit.model.offloading.buses import Bus, Wait
from snugfit.model.offloading.stores import DiskStore, HostPool, Store, bytes_of

# An input up to this size is fetched one layer early. A larger one is not: its pass is short of memory, and so long
# that attention takes far more time than the copy.
MOST_PREFETCHED_BYTES = 2**28
# A run replaces its `OffloadedInputs` when the number of recomputed layers changes, and the new one takes over the
# pool. The pool is freed with the last of them.
_POOLS: weakref.WeakValueDictionary[Bus, HostPool] = weakref.WeakValueDictionary()


class _Offloaded:
    """One saved activation that has been offloaded to `store`, or is being copied there or back."""

    def __init__(self, tensor: Tensor, store: Store, bus: Bus, earlier: "weakref.ref[_Offloaded] | None") -> None:
        self._shape, self._dtype, self._place, self._bus = tensor.shape, tensor.dtype, tensor.device, bus
        self._store, self._earlier = store, earlier
        self._may_prefetch = tensor.nbytes <= MOST_PREFETCHED_BYTES
        self._coming: tuple[Tensor, Wait] | None = None
        self.wait_until_gone = bus.put(bytes_of(tensor), self._store)

    def take(self) -> Tensor:
        """Bring this activation back to the device and return it.

        Also start fetching the one that is needed after it.
        """
        (tensor, wait), self._coming, self._may_prefetch = self._coming or self._fetch(), None, False
        if (earlier := self._earlier and self._earlier()) and earlier._may_prefetch:
            earlier._coming, earlier._may_prefetch = earlier._fetch(), False
        wait()
        return tensor

    def _fetch(self) -> tuple[Tensor, Wait]:
        self.wait_until_gone()
        tensor = torch.empty(self._shape, dtype=self._dtype, device=self._place)
        return tensor, self._bus.fetch(self._store, bytes_of(tensor))


class OffloadedInputs(saved_tensors_hooks):
    """Within this context, the tensors that autograd saves for the backward pass are moved off the device.

    They wait in host memory that later passes use again, or with `on_disk` in files. Use one instance for all the
    layers of a pass.
    """

    def __init__(self, bus: Bus, on_disk: bool) -> None:
        super().__init__(self._send, lambda saved: saved if isinstance(saved, Tensor) else saved.take())
        self._bus = bus
        self._new_store = DiskStore if on_disk else _POOLS.setdefault(bus, HostPool()).new_store
        self._latest: weakref.ref[_Offloaded] | None = None

    def _send(self, tensor: Tensor) -> Tensor | _Offloaded:
        if not tensor.numel():
            return tensor.detach()
        if latest := self._latest and self._latest():
            latest.wait_until_gone()  # Otherwise inputs could pile up on the device, waiting for the bus.
        offloaded = _Offloaded(tensor, self._new_store(tensor.nbytes), self._bus, self._latest)
        self._latest = weakref.ref(offloaded)
        return offloaded
