"""The experts of a mixture of experts (MoE), with their LoRA adapters, computed as a few grouped matmuls.

transformers stacks a layer's experts in two weights, `gate_up_proj` and `down_proj`. Here each token is copied to one
row for each expert that it chose, and the rows are sorted by expert. T is the number of tokens, K the number of experts
that each chooses, and R the number of rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor
from torch.nn import functional

from snugfit.model.expert_kernels import GroupedKernel, Reading, four_bit_reading, grouped_kernel
from snugfit.model.int8 import matrices as int8
from snugfit.model.int8.layers import passes_in_int8, stored_in_int8
from snugfit.model.int8.rounding import rotated
from snugfit.model.kernel_choice import Kernels
from snugfit.model.library_internals import apply_experts_gate
from snugfit.model.overflow import row_scales
from snugfit.model.quantizing import dequantize, dequantize_span, stacked_experts
from snugfit.model.triton_matmul import LEAST_DEPTH, add_matmul, four_bit_matmul, group_gradients

# With an adapter, each expert's rows are padded to whole blocks of this size. One batched matmul then applies the
# adapters of all experts, whatever their rank, and no adapter is ever multiplied out to a whole matrix.
_BLOCK_ROWS = 16


def group_experts(model: Any, kernels: Kernels) -> None:
    """Make the experts of every MoE layer, with any LoRA adapters on them, run as grouped matmuls."""
    for name in stacked_experts(model):
        outermost = model.get_submodule(name.replace(".base_layer", ""))
        outermost.forward = GroupedExperts(outermost, kernels)


class Routing:
    """The indices with which a MoE layer gathers its tokens into one matrix whose rows are sorted by expert.

    A token gets one row for each expert that it chose. The indices are computed on the device, so the host does not
    have to wait for it.
    """

    def __init__(self, chosen: Tensor, experts: int, block: int) -> None:
        """Compute the indices from `chosen` [tokens, experts per token], which holds the experts that each token chose.

        `experts` is the number of experts in the layer. Each expert's rows are padded to a multiple of `block`.
        """
        owners, order = chosen.flatten().sort(stable=True)
        steps = partial(torch.arange, device=chosen.device)
        counts = owners.new_zeros(experts).scatter_add_(0, owners, torch.ones_like(owners))
        padding = -counts % block
        # The number of rows allows for the most padding that any routing needs. Spare rows go to the last expert.
        self.block, self.count = block, (len(order) + min(experts, len(order)) * (block - 1)) // block * block
        self.ends = (counts + padding).cumsum(0).int()
        self.ends[-1:].fill_(self.count)
        sorted_rows = steps(len(order)) + (padding.cumsum(0) - padding).index_select(0, owners)
        self.rows = torch.empty_like(order).scatter_(0, order, sorted_rows).view(chosen.shape)
        self.tokens = order.new_zeros(self.count).scatter_(0, sorted_rows, order // chosen.shape[1])
        self.block_owners = torch.searchsorted(self.ends, steps(0, self.count, block, dtype=torch.int32), right=True)

    @cached_property
    def groups(self) -> list[slice]:
        """For each expert, the slice of the sorted token rows that it processes.

        This is for looping over the experts on a device that has no grouped matmul. Reading it makes the host wait for
        the device.
        """
        ends = self.ends.tolist()
        return list(map(slice, [0, *ends], ends))

    @property
    def row_owners(self) -> Tensor:
        """For each row, the index of its expert."""
        return self.block_owners[:, None].expand(-1, self.block).flatten()

    def to_rows(self, of_tokens: Tensor) -> Tensor:
        return of_tokens.index_select(0, self.tokens)

    def to_tokens(self, of_rows: Tensor) -> Tensor:
        return of_rows.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape).sum(1)


class GroupedExperts:
    """Computes one layer's experts and their adapters with grouped matmuls. It replaces their `forward` method."""

    def __init__(self, module: Any, kernels: Kernels) -> None:
        self._kernels, self._adapters = kernels, {}
        while isinstance(module, ParamWrapper):
            self._adapters[module.parameter_name], module = module, module.base_layer
        self._experts = module
        self._prepared: dict[str, tuple[Tensor, Tensor]] = {}

    def __call__(self, *given: Tensor, **named: Tensor) -> Tensor:
        hidden, chosen, weights = *given, *named.values()  # These are [T, D], [T, K] and [T, K].
        experts, dtype = self._experts, self._kernels.dtype
        routing = Routing(chosen, len(experts.down_proj), _BLOCK_ROWS if self._adapters else 1)
        # A padding row has a weight of 0, so it adds nothing to any gradient.
        shares = weights.new_zeros(routing.count).scatter(0, routing.rows.flatten(), weights.flatten())[:, None]
        with torch.autocast(hidden.device.type, enabled=False):
            rows = _Linearly.apply(hidden.to(dtype), routing.to_rows, routing.to_tokens)
            rows = self._with_bias("gate_up_proj", self._project("gate_up_proj", rows, routing), routing)
            if self._kernels.guards_overflow:
                rows = apply_experts_gate(experts, rows.float()) * shares
                scales = row_scales(rows)
                rows = self._project("down_proj", (rows / scales).to(dtype), routing) * scales
            else:
                rows = self._project("down_proj", apply_experts_gate(experts, rows) * shares.to(dtype), routing)
            rows = self._with_bias("down_proj", rows, routing, shares)
            output = _Linearly.apply(rows, routing.to_tokens, routing.to_rows)
        return output if self._kernels.guards_overflow else output.to(hidden.dtype)

    def _project(self, name: str, rows: Tensor, routing: Routing) -> Tensor:
        """Apply the experts' projection `name`, such as "down_proj", with its LoRA adapter, to `rows` [rows, inputs].

        Each row is one token's input to one expert, and `routing` says which expert that is.
        """
        weight, adapter = getattr(self._experts, name), self._adapters.get(name)
        passes = passes_in_int8(self._experts, name, self._kernels)
        kind = _Stack if passes == "none" else _Int8Stack if passes == "all" else _StackWithInt8Gradient
        output = _GroupedMatmul.apply(rows, weight, kind(weight, self._experts.is_transposed, routing, self._kernels))
        if adapter is None or adapter.disable_adapters:
            return output
        a, b = (factor.index_select(0, routing.block_owners).to(rows.dtype) for factor in self._factors(name))
        blocks = (-1, routing.block)
        return output.unflatten(0, blocks).baddbmm(rows.unflatten(0, blocks) @ a.mT, b).flatten(0, 1)

    def _factors(self, name: str) -> tuple[Tensor, Tensor]:
        """Return the scaled adapters of the projection `name`: [experts, rank, inputs] and [experts, rank, outputs]."""
        if name in self._prepared:
            return self._prepared[name]
        adapter, count = self._adapters[name], len(self._experts.down_proj)
        (active,) = adapter.active_adapters
        # peft stores A as [experts * rank, inputs], and B as [outputs, rank * experts].
        a = adapter.lora_A[active].weight.unflatten(0, (count, -1)) * adapter.scaling[active]
        b = adapter.lora_B[active].weight.unflatten(1, (-1, count)).permute(2, 1, 0).contiguous()
        if self._kernels.forward_only:  # The decoder's weights stay the same, so it need not copy them for each token.
            self._prepared[name] = a, b = a.to(self._kernels.dtype), b.to(self._kernels.dtype)
        return a, b

    def _with_bias(self, name: str, rows: Tensor, routing: Routing, shares: Tensor | None = None) -> Tensor:
        if not self._experts.has_bias:
            return rows
        blocks = (-1, routing.block)
        bias = getattr(self._experts, f"{name}_bias").index_select(0, routing.block_owners).to(rows.dtype)[:, None]
        if shares is None:
            return (rows.unflatten(0, blocks) + bias).flatten(0, 1)
        return rows.unflatten(0, blocks).addcmul(bias, shares.to(rows.dtype).unflatten(0, blocks)).flatten(0, 1)


class _Linearly(torch.autograd.Function):
    """Applies a linear `function`, such as gathering rows, and uses the given `transpose` as its backward pass.

    The backward pass that autograd derives for a gather would add up the gradients with atomic operations.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor], transpose: Any) -> Tensor:
        ctx.transpose = transpose
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None


@dataclass(frozen=True)
class _Stack:
    """A MoE weight that stacks one matrix for each expert. It multiplies each token by its expert's matrix."""

    weight: Any
    is_transposed: bool  # Whether it is stored as [experts, inputs, outputs], instead of [experts, outputs, inputs].
    routing: Routing
    kernels: Kernels

    def product(self, rows: Tensor) -> Tensor:
        """Multiply each of `rows` [rows, inputs] by its expert's matrix."""
        if self._reading == "directly" and rows.shape[1] % LEAST_DEPTH == 0:
            return four_bit_matmul(rows, self.weight.packed, self.weight.quant_state, self.routing.ends)
        if self._reading == "chosen":
            return self._in_a_loop(rows, self._dequantized, self.weight.shape[2 if self.is_transposed else 1])
        return self._multiply(rows, self._matrices())

    def input_gradient(self, grad: Tensor) -> Tensor:
        return self._multiply(grad, self._matrices().mT)

    def weight_gradient(self, rows: Tensor, grad: Tensor) -> Tensor:
        left, right = (rows, grad) if self.is_transposed else (grad, rows)
        if self._kernel == "torch":
            return functional.grouped_mm(left.T, right, offs=self.routing.ends)
        if self._kernel == "triton":
            return group_gradients(left, right, self.routing.ends)
        output = rows.new_empty(self.weight.shape)
        for group, matrix in zip(self.routing.groups, output, strict=True):
            torch.mm(left[group].T, right[group], out=matrix)
        return output

    @cached_property
    def _kernel(self) -> GroupedKernel:
        # The planner always traces torch's kernel. The others need the same memory, but cannot all run on fake tensors.
        return grouped_kernel(self.kernels, *self.weight.shape[1:]) if self.kernels.device.is_present else "torch"

    @cached_property
    def _reading(self) -> Reading:
        if not (hasattr(self.weight, "quant_state") and self.kernels.device.is_present):
            return "all"
        rows_for_each_expert = self.routing.rows.numel() / len(self.weight)
        return four_bit_reading(self.kernels, rows_for_each_expert, self.kernels.forward_only is not None)

    def _matrices(self) -> Tensor:
        """Return the experts' matrices as [experts, inputs, outputs]. 4-bit ones are dequantized in every call."""
        if state := getattr(self.weight, "quant_state", None):
            return dequantize(self.weight.packed, state).to(self.kernels.dtype).unflatten(0, (len(self.weight), -1)).mT
        return (self.weight if self.is_transposed else self.weight.mT).to(self.kernels.dtype)

    def _dequantized(self, expert: int) -> Tensor:
        """Return one 4-bit expert's matrix as [inputs, outputs]."""
        state, size = self.weight.quant_state, self.weight.shape[1:].numel()
        values = dequantize_span(self.weight.packed, state, expert * size, (expert + 1) * size)
        return values.to(self.kernels.dtype).view(-1, state.shape[1]).T

    def _multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        if self._kernel == "torch":
            return functional.grouped_mm(rows, matrices, offs=self.routing.ends)
        if self._kernel == "loop":
            return self._in_a_loop(rows, matrices.__getitem__, matrices.shape[2])
        output = rows.new_empty(len(rows), matrices.shape[2])
        add_matmul(output, rows, matrices, None, None, self.routing.ends, False)
        return output

    def _in_a_loop(self, rows: Tensor, matrix_of: Callable[[int], Tensor], width: int) -> Tensor:
        output = rows.new_empty(len(rows), width)
        for expert, group in enumerate(self.routing.groups):
            if group.stop > group.start:
                torch.mm(rows[group], matrix_of(expert), out=output[group])
        return output


class _StackWithInt8Gradient(_Stack):
    def input_gradient(self, grad: Tensor) -> Tensor:
        turned = int8.add_rotated_gradient(None, grad, self._in_int8(), self.kernels, self.routing)
        return rotated(turned, self.kernels.device)

    def _in_int8(self) -> int8.Rounded:
        return stored_in_int8(self.weight) or int8.rounded_weight(self._matrices().mT, self.kernels)


class _Int8Stack(_StackWithInt8Gradient):
    def product(self, rows: Tensor) -> Tensor:
        inputs = int8.rounded_inputs(rows, self.kernels)
        return int8.output_of(inputs, self._in_int8(), self.kernels, self.routing)


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, stack: _Stack) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None)
        ctx.stack = stack
        return stack.product(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        stack, (rows,), grad = ctx.stack, ctx.saved_tensors, grad.contiguous()
        grad_rows = stack.input_gradient(grad) if ctx.needs_input_grad[0] else None
        return grad_rows, None if rows is None else stack.weight_gradient(rows, grad), None
