"""Spreading a policy's weights over the processes of a run, with FSDP2."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.distributed import get_world_size
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from snugfit.model.lockstep import ShardedLockstep
from snugfit.model.packing import pack_shaped
from snugfit.model.policy import Policy
from snugfit.model.quantized_shards import QuantizedShards


def shard(policy: Policy, offload: bool, quantized: QuantizedShards | None = None) -> None:
    """Divide the policy's weights among the run's processes with FSDP2. With `offload`, they stay in host memory.

    No process ever holds the whole model. Either its weights arrive memory-mapped, and are read one layer at a time,
    or `quantized` has taken this process's part of each layer as it was loaded.
    """
    mesh = init_device_mesh(policy.device.place.type, (get_world_size(),))
    types = MixedPrecisionPolicy(policy.precision.compute, reduce_dtype=torch.float32, cast_forward_inputs=False)
    place = CPUOffloadPolicy(pin_memory=policy.device.has_own_memory) if offload else OffloadPolicy()
    for module in policy.core.get_input_embeddings().modules():
        if hasattr(module, "scalar_embed_scale"):  # Loading has rounded Gemma's embedding scale to the file's type.
            module.embed_scale = torch.tensor(module.scalar_embed_scale, dtype=policy.precision.weights)
    # The few quantized weights outside the layers stay whole. Those inside are sharded as one parameter of bytes.
    ignored = {weight for weight in policy.parameters() if hasattr(weight, "quant_state")}
    ignored |= quantized.joined_weights if quantized else set()
    for module in (*policy.layers, policy):
        _cast_unsharded(module, policy.precision.weights)
        if quantized and module is not policy:
            quantized.add_parameter(module, policy.device.place)
        fully_shard(module, mesh=mesh, mp_policy=types, offload_policy=place, ignored_params=ignored)
    # If no layer is trained, the backward pass would end at the head, and never reach FSDP's hooks that sum the
    # gradients.
    if not any(weight.requires_grad for layer in policy.layers for weight in layer.parameters()):
        policy.core.enable_input_require_grads()
    policy.lockstep = lockstep = ShardedLockstep(policy, policy.layers)

    def on_first_gather(module: nn.Module, _inputs: object) -> None:
        lockstep.note_gathered_weights(module)
        if quantized:
            quantized.point_at_gathered_bytes(module)

    # FSDP sets itself up in its first pass. That must start at the root, and have the adapter switched on.
    with ExitStack() as hooks, lockstep.together():
        for module in (*policy.layers, policy):
            hooks.enter_context(module.register_forward_pre_hook(on_first_gather))
        policy.measure(pack_shaped([(2, 0)]), lambda head: head.features)


@contextmanager
def seeming_cast(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Within this context, the model's weights are placeholders of type `dtype`, so none is read from its file.

    peft rounds a new adapter to the type of its base weights, and that must be the run's type, not the file's.
    """
    stored = [(weight, weight.data) for weight in model.parameters()]
    for weight, _ in stored:
        weight.data = torch.zeros((), dtype=dtype).expand(weight.shape)
    yield
    for weight, data in stored:
        weight.data = data


def _cast_unsharded(module: nn.Module, dtype: torch.dtype) -> None:
    for name, weight in module.named_parameters():
        if type(weight) is nn.Parameter and weight.is_floating_point() and "lora_" not in name:
            weight.data = weight.data.to(dtype)


def gather(weights: dict[str, nn.Parameter], device: torch.device, keep: bool) -> dict[str, Tensor]:
    """Collect the full weights from the shards of all processes. Every process must call this.

    A process that passes `keep=True` gets the weights in host memory. The others get an empty dict.
    """
    gathered = {}
    for name, weight in weights.items():
        whole = weight.detach().to(device).full_tensor()  # type: ignore[attr-defined]
        if keep:
            gathered[name] = whole.cpu()
    return gathered
