"""Streaming frozen weights: a layer's matrices wait off the device, and are copied to it just before they are used.

The device has two slots, each as large as a layer. Streamed layers alternate between them, so that one layer arrives
while another computes. A layer's weights are always views of the same slot. Whatever autograd has saved of them is
therefore valid again as soon as the layer is back, and no kernel needs to know about streaming.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.errors import InputError
from snugfit.model.devices import Device
from snugfit.model.gradient_checkpointing import decoder_layers, wrap_forward
from snugfit.model.int8.layers import quantized_tensors
from snugfit.model.offloading.buses import Bus, Wait
from snugfit.model.offloading.embeddings import stream_embedding, streamable_embeddings
from snugfit.model.offloading.stores import DiskStore, HostStore, Store, bytes_of

SLOTS = 2
_ALIGNMENT = 256  # Matmul kernels are fastest when a matrix starts at a multiple of this many bytes.


def streamed_layers(count: int, layers: int) -> list[int]:
    """Choose which `count` of a model's `layers` decoder layers are streamed, and return their indices.

    They are spread over the model's depth, so that they can be copied while the other layers compute. A larger `count`
    always includes the layers of a smaller one, so a run can stream more layers without bringing any back.
    """
    bits = layers.bit_length()
    return sorted(sorted(range(layers), key=lambda index: f"{index:0{bits}b}"[::-1])[:count])


@dataclass(frozen=True)
class _StoredLayer:
    store: Store
    size: int
    tensors: list[tuple[int, Tensor]]  # Each is paired with the byte at which it starts in the store.


@dataclass
class _Slot:
    memory: Tensor
    layer: int | None = None  # The layer that is in the slot, or on its way there.
    wait: Wait = lambda: None


class WeightStream:
    """Keeps the frozen weights of `count` layers in host memory or on disk, and copies them to the device for each use.

    With `embeddings`, it does the same for the token embeddings. Pass it to `load_weights` as `receiver`. Call `follow`
    once the layers have their adapters and their final `forward` methods.
    """

    def __init__(self, device: Device, bus: Bus, count: int, on_disk: bool, embeddings: bool) -> None:
        self._device, self._bus, self._count, self._with_embeddings = device, bus, count, embeddings
        self._on_disk = on_disk or not device.has_own_memory
        self._layers: list[nn.Module] = []
        self._stored: dict[int, _StoredLayer] = {}
        self._order: list[int] = []  # The indices of the streamed layers, ascending.
        self._slots: list[_Slot] = []
        self._in_use: int | None = None

    def parts_of(self, model: Any) -> list[nn.Module]:
        self._layers = list(decoder_layers(model))
        layers = [self._layers[index] for index in streamed_layers(self._count, len(self._layers))]
        return layers + (streamable_embeddings(model) if self._with_embeddings else [])

    def receive(self, part: nn.Module) -> None:
        new_store = DiskStore if self._on_disk else HostStore
        if isinstance(part, nn.Embedding):
            stream_embedding(part, new_store(part.weight.nbytes), self._bus, self._device)
            return
        tensors = [tensor.requires_grad_(False) for tensor in _frozen_matrices(part)]
        *starts, size = itertools.accumulate((-(-one.nbytes // _ALIGNMENT) * _ALIGNMENT for one in tensors), initial=0)
        stored = _StoredLayer(new_store(size), size, list(zip(starts, tensors, strict=True)))
        for start, tensor in stored.tensors:
            self._bus.put(bytes_of(tensor), stored.store, start)()
        _empty(stored)
        self._stored[self._layers.index(part)] = stored

    def finish(self) -> None:
        """Allocate the two device buffers that the streamed layers share, and point their weights at them."""
        self._order, self._in_use = sorted(self._stored), None
        size = max(stored.size for stored in self._stored.values())
        self._slots = [
            _Slot(torch.zeros(size, dtype=torch.uint8, device=self._device.place)) for _ in self._order[:SLOTS]
        ]
        for index, stored in self._stored.items():
            for start, tensor in stored.tensors:
                tensor.data = self._slot_of(index).memory[start:][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    def follow(self) -> None:
        """Make each streamed layer fetch its weights before its forward pass, and again before its backward pass."""
        for index, stored in self._stored.items():
            memory = self._slot_of(index).memory
            if any(one.requires_grad or one.data_ptr() != memory[start:].data_ptr() for start, one in stored.tensors):
                raise InputError(
                    "This adapter changes the base model's weights, so they cannot be streamed. "
                    "Set fit.stream_layers=none, or export the adapter merged and name that as `model`."
                )
            self._follow(index)

    def grow(self, model: Any, count: int) -> None:
        """Increase the number of streamed layers to `count`, in a model that is already loaded.

        The weights of the newly streamed layers are kept on disk.
        """
        self._count, self._on_disk, self._with_embeddings = count, True, False
        for slot in self._slots:
            slot.wait()
        for stored in self._stored.values():
            _empty(stored)
        self._slots = []
        added = [layer for layer in self.parts_of(model) if self._layers.index(layer) not in self._stored]
        for layer in added:
            self.receive(layer)
            self._follow(self._layers.index(layer))
        self.finish()

    def _follow(self, index: int) -> None:
        wrap_forward(self._layers[index], partial(self._run_layer, index))
        vars(self._layers[index])["is_streamed"] = True  # Code that reads a layer's weights itself must not read these.

    def _run_layer(self, index: int, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        later = [other for other in self._order if other > index]
        earlier = [other for other in reversed(self._order) if other < index]
        # Without a gradient, as in sampling, the last layer is followed by the first layer of the next pass.
        self._use(index, later or ([] if torch.is_grad_enabled() else self._order))
        output = forward(*inputs, **options)
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.requires_grad:
            # Autograd runs the newest operations first, so this is called before all others of this layer.
            hidden.register_hook(lambda _: self._use(index, earlier))
        return output

    def _use(self, index: int, following: list[int]) -> None:
        """Wait until the weights of streamed layer `index` are on the device, and start fetching the next layer's.

        `following` lists the streamed layers that will be needed next, in order.
        """
        if index == self._in_use:  # A layer's recomputation and its backward pass share one copy.
            return
        self._in_use = None
        self._fetch(index).wait()
        self._in_use = index
        if following and self._slot_of(following[0]) is not self._slot_of(index):
            self._fetch(following[0])

    def _fetch(self, index: int) -> _Slot:
        slot, stored = self._slot_of(index), self._stored[index]
        if slot.layer != index:
            slot.layer = None
            slot.wait, slot.layer = self._bus.fetch(stored.store, slot.memory[: stored.size]), index
        return slot

    def _slot_of(self, index: int) -> _Slot:
        return self._slots[self._order.index(index) % SLOTS]


def _frozen_matrices(layer: nn.Module) -> Iterator[Tensor]:
    """Yield the tensors that hold a layer's matrices and any scales of theirs, without its norms and adapters."""
    for name, weight in layer.named_parameters():
        if getattr(weight, "quant_state", None):
            # A parameter's `data` would be a new tensor, which could not be pointed at a slot.
            yield from (owner if key == "data" else getattr(owner, key) for owner, key in quantized_tensors(weight))
        elif weight.ndim > 1 and "lora_" not in name and "modules_to_save" not in name:
            yield weight


def _empty(stored: _StoredLayer) -> None:
    """Free the device memory of a streamed layer's weights. The tensors keep their shapes and types."""
    for _, tensor in stored.tensors:
        tensor.data = tensor.new_zeros(()).expand(tensor.shape)
