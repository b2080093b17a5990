"""Learning what a model's layers do by running the model on torch's meta device, where tensors have only shapes.

Families name their sizes in many ways, so no size is read from the config. The attention function sees each layer's
heads and mask, and transformers' own cache shows what each layer keeps for later tokens.
"""

import inspect
import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from snugfit.model.attention.dispatch import set_attention
from snugfit.model.config_cache import once_per_config
from snugfit.model.families import runs_own_code
from snugfit.model.gradient_checkpointing import decoder_layers
from snugfit.model.library_internals import takes_attention_interface, without_optional_recurrence_kernel
from snugfit.model.wrappers import empty_model, is_wrapper

_IMPLEMENTATION = "snugfit-survey"
_TOKENS = 2
_LONGEST_ROW = 2**18  # Masks are examined for a row of this many tokens.


@dataclass(frozen=True)
class LayerShape:
    """The sizes of one layer's attention or recurrence. The planner predicts the layer's work and cache from them."""

    heads: int = 0  # This is 0 in a layer without attention.
    key_heads: int = 0
    head_size: int = 0
    window: int | None = None
    cached: int = 0  # The elements that the KV cache holds for each token.
    state: int = 0  # The elements in a recurrent layer's state, which is kept in fp32.
    convolved: int = 0  # The elements of the latest inputs that its convolution keeps.


@dataclass(frozen=True)
class Survey:
    shapes: tuple[LayerShape, ...]
    obstacle: str | None  # What was seen that rules out packing, as a clause that can follow "because".
    layers_with_every_kind: int = 0  # The model's first this many layers include one of each kind.


@dataclass(frozen=True)
class _Call:
    """What a layer passed to the attention function."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]


@once_per_config
def survey(config: Any) -> Survey:
    """Run the model of `config` without weights, and return its layers' shapes and any obstacle to packing."""
    with torch.device("meta"):
        model = empty_model(config, torch.bfloat16, trust_remote_code=runs_own_code(config)).eval()
    layers = decoder_layers(model)
    kinds = _run_one_layer_of_each_kind(layers, config.get_text_config())
    try:
        cache = _run(model)
    except Exception:  # A model's own code may look at its tensors' values, which meta tensors do not have.
        return Survey((_usual_shape(config.get_text_config()),) * len(layers), "it cannot be run without its weights")

    shapes, obstacles = {}, []
    for index in sorted(set(kinds)):
        calls = [
            vars(module)["surveyed_call"] for module in layers[index].modules() if hasattr(module, "surveyed_call")
        ]
        kept = cache[index] if index < len(cache) else None
        shapes[index] = _shape(calls, kept, config.get_text_config())
        obstacles.append(_obstacle(layers[index], calls, kept))
    if not any(shape.heads for shape in shapes.values()):
        obstacles.append("it has no attention layers")
    if not any(hasattr(module, "surveyed_call") for module in model.modules()):
        obstacles.append("its attention cannot be replaced through transformers' attention interface")
    return Survey(
        tuple(shapes[index] for index in kinds), next(filter(None, obstacles), None), max(kinds, default=0) + 1
    )


def _run_one_layer_of_each_kind(layers: nn.ModuleList, config: Any) -> list[int]:
    """Patch `layers` so that only the first of each kind runs, and the others return its output. This saves time.

    Return, for each layer, the index of the first layer of its kind.
    """
    outputs: dict[int, Any] = {}

    def run_once(first: int, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        if first not in outputs:
            outputs[first] = forward(*inputs, **options)
        return outputs[first]

    types = getattr(config, "layer_types", None) or ()
    looks = [(types[index : index + 1], _look(layer)) for index, layer in enumerate(layers)]
    kinds = [looks.index(look) for look in looks]
    for first, layer in zip(kinds, layers, strict=True):
        layer.forward = partial(run_once, first, layer.forward)
    return kinds


def _look(layer: nn.Module) -> list[Hashable]:
    """Return what tells kinds of layer apart: the shapes of the layer's weights, and its modules' settings."""
    look: list[Hashable] = [weight.shape for weight in layer.parameters()]
    for module in layer.modules():
        settings = vars(module).items()
        look += [value for name, value in settings if isinstance(value, int | str) and name != "layer_idx"]
    return look


@torch.no_grad()
def _run(model: Any) -> list[Any]:
    """Run the model on a few tokens, and return the layers of the cache that it fills."""
    if takes_attention_interface(model):
        set_attention(model, _IMPLEMENTATION)
    if any(hasattr(module, "has_gate") for module in model.modules()):
        model.get_decoder().set_experts_implementation("batched_mm")  # The others read the router's choices.
    if is_wrapper(model.config):  # A wrapper looks for images among the tokens, which have no values here.
        model = model.get_decoder()
    options = {"use_cache": True} if "use_cache" in inspect.signature(model.forward).parameters else {}
    # transformers would warn that an optional kernel is missing, although nothing is computed here.
    quietly = mock.patch.object(logging.getLogger("transformers.integrations.hub_kernels"), "disabled", True)
    with quietly, without_optional_recurrence_kernel(model):
        output = model(input_ids=torch.zeros(1, _TOKENS, dtype=torch.long, device="meta"), **options)
    return next((value.layers for value in output.values() if hasattr(value, "layers")), [])


def _shape(calls: list[_Call], kept: Any, config: Any) -> LayerShape:
    """Return a layer's shape, given its calls of the attention function, and what it `kept` in the cache."""
    keys_and_values = [tensor for name in ("keys", "values") for tensor in _tensors(kept, name)]
    cached = sum(tensor.numel() // tensor.shape[-2] for tensor in keys_and_values if tensor.numel())
    states = [sum(tensor.numel() for tensor in _tensors(kept, name)) for name in ("recurrent_states", "conv_states")]
    if calls:
        call = calls[0]
        size, window = max(call.key.shape[-1], call.value.shape[-1]), call.options.get("sliding_window")
        return LayerShape(call.query.shape[1], call.key.shape[1], size, window, cached, *states)
    if cached:  # The layer has attention code of its own.
        _, key_heads, _, size = keys_and_values[0].shape
        heads = getattr(config, "num_attention_heads", key_heads)
        return LayerShape(heads, key_heads, size, getattr(kept, "sliding_window", None), cached, *states)
    return LayerShape(state=states[0], convolved=states[1])


def _tensors(kept: Any, name: str) -> list[Tensor]:
    held = getattr(kept, name, None)
    return [one for one in (held.values() if isinstance(held, dict) else [held]) if isinstance(one, Tensor)]


def _usual_shape(config: Any) -> LayerShape:
    """Return the shape of a layer of plain multi-head attention, which is assumed where nothing could be observed."""
    if not (heads := getattr(config, "num_attention_heads", 0)):
        return LayerShape()
    return LayerShape(heads, heads, config.hidden_size // heads, cached=2 * config.hidden_size)


def _obstacle(layer: nn.Module, calls: list[_Call], kept: Any) -> str | None:
    """Return why a layer cannot be packed, if that shows in its structure.

    Some of these reasons matter only in long rows, so a comparison on short ones would miss them.
    """
    has_state = _tensors(kept, "recurrent_states") or _tensors(kept, "conv_states")
    if has_state and not any(map(is_delta_net, layer.modules())):
        return "its recurrent or convolutional layers would carry one row into the next"
    for call in calls:
        given = {name for name, value in call.options.items() if isinstance(value, Tensor)}
        if unknown := sorted(given - {"position_ids", "s_aux"}):
            return f"its attention takes `{unknown[0]}`"
        if not _is_causal_window(call.mask, call.options.get("sliding_window")):
            return "its attention has a mask of its own"
    return None


def is_delta_net(module: nn.Module) -> bool:
    return type(module).__name__.endswith("GatedDeltaNet")


def _is_causal_window(mask: Any, window: int | None) -> bool:
    """Return whether `mask` shows each token just the latest `window` tokens, or all earlier ones without a window."""
    if not hasattr(mask, "allows"):  # The model has made or edited the mask by itself.
        return False
    length = _LONGEST_ROW
    queries, keys, zero = torch.tensor([[0], [length // 3], [length - 1]]), torch.arange(length), torch.tensor(0)
    expected = (keys <= queries) & (keys > queries - (window or length))
    try:
        return torch.equal(mask.allows(zero, zero, queries, keys), expected)
    except (RuntimeError, IndexError):  # The mask depends on the inputs, which are on the meta device.
        return False


def _record(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any) -> Any:
    module.surveyed_call = _Call(query, key, value, attention_mask, options)
    return query.new_empty(len(query), query.shape[2], query.shape[1], value.shape[-1]), None


def _mask(mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
    """Stand in for transformers' mask builder. Return a meta tensor that keeps `mask_function` as `.allows`."""
    mask: Any = torch.empty(1, 1, _TOKENS, _TOKENS, dtype=torch.bool, device="meta")
    mask.allows = mask_function
    return mask


AttentionInterface.register(_IMPLEMENTATION, _record)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
