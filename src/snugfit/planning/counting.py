"""Counting the memory that is in use, and the work that is done, while a pass runs on fake tensors.

This uses private interfaces of torch, which tests/planning/test_library_internals.py tests one by one.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from snugfit.model import triton_matmul  # noqa: F401  # It defines the operations in `torch.ops.snugfit`.
from snugfit.planning import fake_tensors
from snugfit.planning.onednn_memory import matmul_buffer_bytes

aten = torch.ops.aten
_DEVICE_OF, _CPU = torch.ops.prim.device.default, torch.device("cpu")
# For each kind of matmul, where its two matrices are among the arguments.
_MATMULS = {aten.mm: 0, aten.bmm: 0, aten._grouped_mm: 0, aten.addmm: 1, aten.addmm_: 1, aten.baddbmm: 1}
_MATMULS |= {aten.baddbmm_: 1, aten._int_mm: 0, torch.ops.snugfit.add_matmul: 1}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided}
_LOOKUPS = {aten.embedding, aten.index_select, aten.index, aten.gather}
_CPU_ATTENTION = (
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
)
_ONEDNN_MATMUL = "_linear_pointwise"  # by name, as not every build has it
# A matmul with fewer operations than this for each byte, such as an adapter's, is limited by memory bandwidth.
_THIN_MATMUL = 50
_FLASH_PADDING = 128  # Flash attention's backward pass adds this many rows for each sequence to the queries' gradient.
# A compiled function checks its arguments before it runs, which takes Python as long as this many ordinary calls.
_COST_OF_A_COMPILED_CALL = 8


@dataclass
class Usage:
    """The memory and work of one stage of a pass, such as one layer's forward pass.

    `peak` is the most bytes in use during the stage, and `change` is the bytes in use at its end. Both are relative to
    the bytes in use at its start.
    """

    peak: int = 0
    change: int = 0
    offloaded: int = 0
    flops: float = 0
    int8_operations: float = 0
    moved: float = 0  # bytes read and written, outside of the large matmuls and attention
    calls: float = 0
    compiled_calls: float = 0  # how many of the `calls` are to functions that `torch.compile` made

    @property
    def host_calls(self) -> float:
        """The number of ordinary calls that would keep Python busy for as long as this stage does."""
        return self.calls + (_COST_OF_A_COMPILED_CALL - 1) * self.compiled_calls


class OperationCounter(TorchDispatchMode):
    """A context that runs every torch operation on fake tensors, and counts its memory and work.

    The counts are kept separately for each stage of the pass, such as one layer's forward pass. `begin(name)` starts a
    stage, and `usages` maps each stage's name to its `Usage`.
    """

    def __init__(self, fakes: FakeTensorMode, threads: int, is_for_this_cpu: bool = False) -> None:
        super().__init__()
        self._fakes, self._threads, self._is_for_this_cpu = fakes, threads, is_for_this_cpu
        self.usages: dict[Hashable, Usage] = {}
        self._alive: set[int] = set()
        self._calls_weight = self._work_weight = 1.0
        self._is_inside_a_kernel = False
        self.begin("start")

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and torch's guard against that is paid on every call

    def begin(self, name: Hashable) -> None:
        self.current = self.usages.setdefault(name, Usage())

    @contextmanager
    def repeating(self, calls: float, work: float) -> Iterator[None]:
        """In this context, multiply the counted kernel calls by `calls`, and the FLOPs and bytes moved by `work`.

        This lets a few traced operations stand for many that are skipped.
        """
        self._calls_weight, self._work_weight = calls, work
        yield
        self._calls_weight = self._work_weight = 1.0

    def as_one_kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` so that a trace counts it as one compiled kernel, with no intermediate tensors."""

        def call(*arguments: Any) -> Any:
            self._is_inside_a_kernel = True
            try:
                result = function(*arguments)
            finally:
                self._is_inside_a_kernel = False
            self._record(function, arguments, [one for one in arguments if isinstance(one, Tensor)], result)
            self.current.compiled_calls += self._calls_weight
            return result

        return call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE_OF:  # More than half of all calls only ask for a tensor's device.
            return _CPU
        operation = func.overloadpacket
        if operation is aten._grouped_mm:
            inputs, result = list(args[:3]), _grouped_matmul(*args[:3])
        else:
            inputs, result = fake_tensors.call(self._fakes, func, args, kwargs or {})
        if not (func.is_view or func.namespace == "prim" or self._is_inside_a_kernel):
            self._record(operation, args, inputs, result)
        return result

    def _record(self, operation: Any, args: Any, inputs: list[Tensor], result: Any) -> None:
        leaves = [result] if isinstance(result, Tensor) else tree_leaves(result)
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        borrowed = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if id(storage) not in self._alive and id(storage) not in borrowed:
                self._alive.add(id(storage))
                self.current.change += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.current.peak = max(self.current.peak, self.current.change + self._scratch(operation, args))
        if operation not in _ALLOCATIONS and operation is not aten._unsafe_view:
            self._count_work(operation, args, inputs, outputs)

    def _scratch(self, operation: Any, args: Any) -> int:
        """Return the bytes that a kernel allocates only while it runs, which fake tensors do not show."""
        if not self._is_for_this_cpu or operation not in (aten.mm, aten.addmm, aten.addmm_):
            return _attention_scratch(operation, args, self._threads)
        left, right = args[_MATMULS[operation] :][:2]
        shape, transposed = (*left.shape, right.shape[1]), (left.stride(1) != 1, right.stride(1) != 1)
        with _disable_current_modes():  # Real matmuls are measured.
            return matmul_buffer_bytes(shape, left.dtype, transposed, adds=operation is not aten.mm)

    def _free(self, key: int, size: int) -> None:
        self._alive.discard(key)
        self.current.change -= size

    def _count_work(self, operation: Any, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.current.calls += self._calls_weight
        if "scaled_dot_product" in operation.__name__ or "varlen" in operation.__name__:
            return  # Attention's work depends on the rows' lengths, not on the pack's, so it is counted from the data.
        moved = sum(map(_bytes, outputs + (outputs if operation in _LOOKUPS else inputs)))
        if operation is aten.index_add_:  # It reads its source, and reads and writes as much of its target.
            moved = 3 * _bytes(inputs[-1])
        if operation in _MATMULS or operation.__name__ == _ONEDNN_MATMUL:
            left, result = args[_MATMULS.get(operation, 0)], (outputs or inputs)[0]
            flops = 2 * left.numel() * result.shape[-1]
            if left.dtype == torch.int8:
                self.current.int8_operations += flops * self._work_weight
            else:
                self.current.flops += flops * self._work_weight
            if flops > _THIN_MATMUL * moved:
                return
        self.current.moved += moved * self._work_weight


def _bytes(tensor: Tensor) -> int:
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


def _attention_scratch(operation: Any, args: Any, threads: int) -> int:
    """Return the bytes that an attention kernel allocates only while it runs, which fake tensors do not show."""
    if operation.__name__ == "_varlen_attn_backward":
        # The queries' gradient in fp32, and those of shared keys and values once for each head that reads them.
        query, key, starts = args[1], args[2], args[6]
        padding = _FLASH_PADDING * (len(starts) - 1) * math.prod(query.shape[1:])
        groups = query.shape[1] // key.shape[1]
        repeated = 2 * groups * key.numel() * key.itemsize if groups > 1 else 0
        return 4 * (query.numel() + padding) + repeated
    if operation not in _CPU_ATTENTION:
        return 0
    # A tile of scores for each thread, and a copy of the gradient.
    backward = operation is _CPU_ATTENTION[1]
    queries, keys = args[backward].shape[2], args[backward + 1].shape[2]
    tile = 4 * min(queries, 256 if queries >= 768 else 64 if queries >= 192 else 32) * min(keys, 512)
    copied = backward and not args[0].transpose(1, 2).is_contiguous()
    return threads * tile * (1 + backward) + (args[0].numel() * args[0].element_size() if copied else 0)


def _grouped_matmul(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """Return an empty tensor with the shape of a grouped matmul's result.

    This replaces torch's version for fake tensors, which accepts only bf16, unlike the real kernels.
    """
    groups = (len(offsets),) if right.ndim == 2 else ()
    return left.new_empty((*groups, left.shape[0], right.shape[-1]))
