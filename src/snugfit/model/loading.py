"""Loading a model's config and weights from a folder or from the Hub."""

import copy
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import logging as transformers_logging

from snugfit.errors import InputError
from snugfit.files.hub import model_file
from snugfit.model.attention.dispatch import use_own_attention
from snugfit.model.devices import Device, find_device
from snugfit.model.kernel_choice import Kernels
from snugfit.model.precision import DTYPES
from snugfit.model.quantizing import (
    nf4_config,
    preload_bitsandbytes,
    prepare_4bit_model,
    read_by_mamba_kernels,
    stacked_experts,
)
from snugfit.model.random_models import MadeUpModel
from snugfit.model.recurrence.stock_layers import hiding_fla_without_a_card
from snugfit.model.weights.dequantizing import stored_format
from snugfit.model.weights.lazy_tensors import Checkpoint, LazyTensor, read_checkpoint
from snugfit.model.weights.loading_in_turn import Receiver, load_in_turn
from snugfit.model.wrappers import empty_model, is_wrapper
from snugfit.runs import ModelSource
from snugfit.text import suggestion

# Names from before transformers 5, which model cards still give.
_OLD_ROPE_KEYS = {"rope_scaling", "rope_theta"}


def load_config(
    location: str, overrides: dict[str, Any] | None = None, trust_remote_code: bool = False
) -> PreTrainedConfig:
    preload_bitsandbytes()  # This must come before peft is used, and every job reads a config first.
    if Path(location).is_absolute() and not Path(location).exists():
        raise InputError(f"The model {location} does not exist. Give a model's folder or a hub id.")
    try:
        config = AutoConfig.from_pretrained(location, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise _cannot_load(location, error) from error
    return with_overrides(config, overrides or {})


def with_overrides(config: PreTrainedConfig, overrides: dict[str, Any]) -> PreTrainedConfig:
    if not overrides:
        return config
    if is_wrapper(config):  # Keys that the wrapper lacks are meant for its text model, which is the one that trains.
        of_text = {
            key: value
            for key, value in overrides.items()
            if hasattr(config.text_config, key) or not hasattr(config, key)
        }
        changed = copy.deepcopy(config)
        changed.update({key: value for key, value in overrides.items() if hasattr(config, key)})
        changed.text_config = with_overrides(config.text_config, overrides.get("text_config", {}) | of_text)
        return changed
    values = config.to_dict()
    for key, value in copy.deepcopy(overrides).items():
        if key in _OLD_ROPE_KEYS | {"rope_parameters"} and values.get("rope_parameters"):
            values["rope_parameters"] = _changed_rope(values["rope_parameters"], key, value)
        elif hasattr(config, key):
            values[config.attribute_map.get(key, key)] = value
        else:
            hint = suggestion(key, [*values, *_OLD_ROPE_KEYS])
            raise InputError(f"model_overrides.{key} is not in this model's config.json.{hint}")
    if "layer_types" not in overrides and any("window" in key or "layers" in key for key in overrides):
        values.pop("layer_types", None)  # It is derived from those keys, so it has to be derived again.
    try:
        changed = type(config).from_dict(values)
    except Exception as error:  # configs check their fields with exception types of their own
        raise InputError(f"model_overrides {json.dumps(overrides)} do not suit this model: {error}") from error
    changed.name_or_path = config.name_or_path
    return changed


def _changed_rope(rope: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    if key == "rope_theta":
        return rope | {key: value}
    if not isinstance(value, dict | None):
        raise InputError(f"model_overrides.{key} must be a mapping, such as {{rope_type: yarn, factor: 4.0}}.")
    change = value or {"rope_type": "default"}
    return rope | {"rope_type" if name == "type" else name: setting for name, setting in change.items()}


def load_weights(
    source: ModelSource,
    device: Device,
    dtype: torch.dtype | None,
    made_up: MadeUpModel | None = None,
    receiver: Receiver | None = None,
) -> PreTrainedModel:
    """Load the base model, without its adapter, straight onto the device. With no `dtype`, it keeps its stored type.

    If `made_up` is given, that random model supplies the config and the weights, and no files are read. If `receiver`
    is given, it is handed layers as soon as they are loaded, so that it can offload or shard them.
    """
    config = (
        copy.deepcopy(made_up.config)
        if made_up
        else load_config(source.base, source.overrides, source.trust_remote_code)
    )
    if not receiver and not _needs_own_loader(config, source):
        model = _from_pretrained(config, source, device, dtype, made_up)
    elif made_up:
        checkpoint = {name: LazyTensor.of(tensor) for name, tensor in made_up.tensors(device).items()}
        model = load_in_turn(config, checkpoint, source, device, dtype, receiver)
    else:
        checkpoint = _read_checkpoint(source.base, mapped=dtype is None)
        model = load_in_turn(config, checkpoint, source, device, dtype, receiver)
        if model_file(source.base, "generation_config.json"):
            model.generation_config = GenerationConfig.from_pretrained(source.base)
    prepare_4bit_model(model, dtype)
    use_own_attention(model)
    return model


def load_all_but_layers(source: ModelSource, device: Device, dtype: torch.dtype) -> PreTrainedModel:
    """Load the base model, frozen, with placeholders for its layers' matrices. Each has a method `read`."""
    config = load_config(source.base, source.overrides, source.trust_remote_code)
    checkpoint = _read_checkpoint(source.base, mapped=False)
    model = load_in_turn(config, checkpoint, source, device, dtype, reads_layers=False)
    use_own_attention(model)
    return model.requires_grad_(False)


def _needs_own_loader(config: PreTrainedConfig, source: ModelSource) -> bool:
    if is_wrapper(config) or stored_format(config) in ("fp8", "mxfp4"):
        return True
    if not source.quantized:
        return False
    # transformers would quantize every linear layer, and no experts.
    model = empty_model(config, trust_remote_code=source.trust_remote_code)
    if source.quantized_experts and stacked_experts(model):
        return True
    return not stored_format(config) and bool(read_by_mamba_kernels(model))


def _read_checkpoint(location: str, mapped: bool) -> Checkpoint:
    try:
        return read_checkpoint(location, mapped)
    except OSError as error:
        raise _cannot_load(location, error) from error


@hiding_fla_without_a_card()
def _from_pretrained(
    config: PreTrainedConfig,
    source: ModelSource,
    device: Device,
    dtype: torch.dtype | None,
    made_up: MadeUpModel | None,
) -> PreTrainedModel:
    options: dict[str, Any] = (
        {"state_dict": made_up.tensors(device)} if made_up else {"trust_remote_code": source.trust_remote_code}
    )
    if source.quantized and not stored_format(config):
        options["quantization_config"] = nf4_config(dtype, source.double_quant)
    had_progress_bar = transformers_logging.is_progress_bar_enabled()
    if not sys.stderr.isatty() or made_up:
        transformers_logging.disable_progress_bar()
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)] if made_up else AutoModelForCausalLM
    try:
        model, report = kind.from_pretrained(
            None if made_up else source.base,
            config=config,
            dtype=dtype or "auto",
            device_map={"": device.place},
            output_loading_info=True,
            # Otherwise transformers fetches kernels from the hub, and unfuses our layers at every train() and eval().
            use_kernels=False,
            **options,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise _cannot_load(source.base, error) from error
    finally:
        if had_progress_bar:
            transformers_logging.enable_progress_bar()
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{source.base} has no weights for {missing[0]} and {len(missing) - 1} more, which would be left random. "
            "Download the model again, and check that model_overrides keep its shape."
        )
    return model


def load_for_inference(
    source: ModelSource, *, device: Device | None = None, dtype: torch.dtype | None = None
) -> torch.nn.Module:
    # These modules import peft, which is slow to import and is not needed for reading a config.
    from snugfit.model.adapters import load_adapter
    from snugfit.model.fused.projections import project_one
    from snugfit.model.int8.layers import Int8Storing, int8_weights
    from snugfit.model.offloading.inference import make_room
    from snugfit.model.policy import kernels_for, prepare_layers

    device = device or find_device()
    dtype = dtype or DTYPES[device.fastest_precision]
    config = load_config(source.base, source.overrides, source.trust_remote_code)
    kernels = kernels_for(config, Kernels(device, dtype))
    in_int8, stream = make_room(config, source, device, dtype)
    receiver = Int8Storing(kernels, source.quantized_experts, then=stream) if in_int8 else stream
    base = load_weights(source, device, dtype, receiver=receiver)
    if in_int8:  # The model's own linear layers cannot read such weights.
        for linear, _ in int8_weights(base, with_experts=False):
            linear.forward = partial(project_one, linear, kernels)
    model = load_adapter(base, source.adapter) if source.adapter else base
    prepare_layers(base, kernels)
    if stream:
        stream.follow()
    return model.eval()


def _cannot_load(location: str, error: Exception) -> InputError:
    reason = str(error).strip().partition("\n")[0]
    if "trust_remote_code" in str(error):
        return InputError(f"{location} needs its own Python code to run. Read that code, then set trust_remote_code.")
    if Path(location).exists():
        return InputError(f"{location} is not a whole causal language model: {reason} Check the folder's files.")
    return InputError(
        f"The model {location} could not be fetched: {reason} "
        "Check the name and the connection; for a gated or private model, run `hf auth login`."
    )
