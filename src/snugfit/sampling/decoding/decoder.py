"""The fast decoder runs the layers of training for sampling, with a cache that is allocated once.

It differs from a training pass in two things. Attention and recurrent layers read earlier tokens from the cache in
caches.py, and the fused layers call the operations in operations.py, which have no backward pass.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from snugfit.model.devices import Device
from snugfit.model.dimensions import active_experts, layer_shapes
from snugfit.model.expert_kernels import grouped_kernel
from snugfit.model.families import why_plain
from snugfit.model.fast_kernels import GRAPHS, LAYERS
from snugfit.model.gradient_checkpointing import decoder_layers
from snugfit.model.kernel_choice import Kernels
from snugfit.model.own_head import PackedHead
from snugfit.model.policy import kernels_for, prepare_for_packs, prepare_layers
from snugfit.sampling.decoding.caches import Prefill, SlotCache, Step, Stretch, can_hold
from snugfit.sampling.decoding.operations import DecodingOperations

# How a model is sampled: by the fast decoder with or without CUDA graphs, or by its own code.
Way = Literal["graphs", "decoder", "plain"]


def fastest_way(config: Any, kernels: Kernels, is_whole: bool) -> Way:
    """Return the fastest way to sample from a model: "graphs", "decoder" or "plain" (see `trusted_way`).

    `is_whole` says whether all the weights are on the device, in the type that they are computed in.
    """
    if not is_whole or not LAYERS.is_on(kernels.plain) or why_plain(config):
        return "plain"
    if not all(map(can_hold, layer_shapes(config))):
        return "plain"
    # A loop over the experts makes the host wait for the card, which a graph cannot do.
    has_a_loop = active_experts(config) > 1 and grouped_kernel(kernels) == "loop"
    return "graphs" if kernels.device.kind == "cuda" and GRAPHS.is_on(kernels.plain) and not has_a_loop else "decoder"


def weights_type(core: Any) -> torch.dtype:
    return core.get_input_embeddings().weight.dtype


class Decoder:
    """Runs a model for sampling, with a cache for `slots` sequences of up to `capacity` tokens each.

    It must be used with gradients turned off, and be made again after the model's weights have changed.
    """

    def __init__(self, core: Any, device: Device, slots: int, capacity: int, plain: tuple[str, ...] = ()) -> None:
        model, self._device = _sharing_weights(core), device
        dtype = weights_type(core)
        kernels = kernels_for(
            core.config, Kernels(device, dtype, plain, forward_only=DecodingOperations(dtype, device, plain))
        )
        prepare_for_packs(model, kernels)
        prepare_layers(model, kernels)
        self._head, like = PackedHead(model), torch.empty(0, dtype=kernels.dtype, device=device.place)
        self.cache = SlotCache(list(decoder_layers(model)), layer_shapes(core.config), slots, capacity, like)
        self._inputs = self.cache.steps.new_zeros(3, slots)
        self._logits: Tensor | None = None

    def prefill(self, stretches: Sequence[Stretch]) -> None:
        """Run parts of several prompts through the model in one pass, and add them to the cache."""
        layout = Prefill(self.cache, stretches, self._device)
        self._head.run_decoder(layout.tokens, layout.positions, layout)

    def prepare_step(
        self, rows: int, length: int
    ) -> tuple[Callable[[list[int], list[int]], None], Callable[[], Tensor]]:
        """Prepare a decoding step for the cache's first `rows` sequences, as two functions to call in turn.

        Each sequence must have fewer than `length` tokens so far. The first function sets the inputs: each sequence's
        next token and its position. It may be given fewer than `rows` of them. The second runs the model and returns
        the logits [rows, vocabulary], which the next step may overwrite.
        """
        inputs = self._inputs[:, :rows]
        tokens, positions, written_at = inputs
        step = Step(self.cache, positions, written_at, length)

        def feed(ids: list[int], at: list[int]) -> None:
            zeros, beyond = [0] * (rows - len(ids)), [self.cache.capacity] * (rows - len(ids))
            inputs.copy_(self._device.tensor([ids + zeros, at + zeros, at + beyond]))

        def run() -> Tensor:
            step.begin()
            output = self._head.run_decoder(tokens, positions, step)
            logits = self._head.logits(output.last_hidden_state[0])
            if self._device.kind != "cuda":
                return logits
            if self._logits is None:  # All graphs leave their result in this one buffer.
                self._logits = logits.new_empty(self._inputs.shape[1], logits.shape[1])
            return self._logits[:rows].copy_(logits)

        return feed, run


def _sharing_weights(core: Any) -> Any:
    """Return a copy of the model that shares its weights, and whose modules have their classes' own `forward` methods.

    The decoder can then replace those methods without disturbing the model that is being trained.
    """
    configs: dict[int, Any] = {}

    def copied(module: nn.Module) -> nn.Module:
        twin, attributes = object.__new__(type(module)), vars(module) | {"training": False}
        for name, value in attributes.items():
            if name == "config":
                attributes[name] = copy.deepcopy(value, configs)
            elif isinstance(value, dict):  # A module keeps its children, its weights and its hooks in dictionaries.
                attributes[name] = held = value.copy()
                for key, child in value.items():
                    if isinstance(child, nn.Module):
                        held[key] = copied(child)
        for name in ("forward", "own_forward"):
            attributes.pop(name, None)
        vars(twin).update(attributes)
        return twin

    return copied(core)
