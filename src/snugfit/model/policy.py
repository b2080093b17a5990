"""The policy is the model that is being trained. It takes a pack and a loss, and computes the loss's gradient."""

import sys
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn

from snugfit.model.attention.dispatch import IMPLEMENTATION, set_attention
from snugfit.model.attention.layout import NO_REUSE, Layout, Reuse
from snugfit.model.devices import Device, without_cudnn_attention
from snugfit.model.dimensions import active_experts
from snugfit.model.experts import group_experts
from snugfit.model.families import family_of, why_model_is_plain
from snugfit.model.fast_kernels import HEAD, LAYERS, SDPA
from snugfit.model.fused.hybrid_layers import fuse_hybrid_layers
from snugfit.model.fused.layers import fuse
from snugfit.model.gradient_checkpointing import decoder_layers
from snugfit.model.head import Head, Loss, chunks_at_once
from snugfit.model.kernel_choice import Kernels
from snugfit.model.lockstep import Lockstep
from snugfit.model.overflow import keep_large_values_in_fp32
from snugfit.model.own_head import OwnHead, PackedHead
from snugfit.model.packing import Pack
from snugfit.model.precision import Precision
from snugfit.model.quantizing import stacked_experts
from snugfit.model.recurrence.delta_net import pack_recurrent_layers
from snugfit.model.recurrence.stock_layers import keep_stock_layers_in_torch


class Policy(nn.Module):
    """The model that is being trained, with methods that compute a pack's loss and gradient.

    This base class is the plain path, which works for any causal model: it runs the model's own forward pass on one
    sample at a time. It is a module so that sharding has one forward pass to wrap, from the embeddings to the head.
    """

    def __init__(self, model: Any, precision: Precision, device: Device, chunks_logits: bool = False) -> None:
        super().__init__()
        self.model = model
        self.precision, self._text_config = precision, model.config.get_text_config()
        self.device, self.lockstep = device, Lockstep()
        self._own_head = OwnHead(self.core, device, split=chunks_logits)

    @property
    def core(self) -> Any:
        """The transformers model, without peft's wrapper around it."""
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    @cached_property
    def layers(self) -> list[nn.Module]:
        return list(decoder_layers(self.model))

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def trainable_in_head(self) -> list[nn.Parameter]:
        """Return the trainable weights that turning hidden states into logits may use.

        These are the output layer's weights, and any others outside the decoder.
        """
        below = set(self.core.get_decoder().parameters()) - set(self.core.get_output_embeddings().parameters())
        return [weight for weight in self.core.parameters() if weight.requires_grad and weight not in below]

    def tensor(self, array: Any) -> Tensor:
        return self.device.tensor(array)

    def autocast(self) -> torch.autocast:
        """Return a context in which matmuls run in the run's precision, if the weights are stored in a wider type."""
        dtype = self.precision.compute if self.precision.weights != self.precision.compute else None
        # The cache would keep a 16-bit copy of every weight alive for the whole pass.
        return torch.autocast(self.device.place.type, dtype, enabled=dtype is not None, cache_enabled=False)

    def measure(self, pack: Pack, loss: Loss, reuse: Reuse = NO_REUSE) -> Tensor:
        """Run the model on the pack without a gradient, and return the result of `loss` for the pack's `Head`."""
        with torch.no_grad(), without_cudnn_attention():
            return self(pack, loss, None, reuse)[0]

    def accumulate(self, pack: Pack, loss: Loss, scale: float, reuse: Reuse = NO_REUSE) -> Tensor:
        """Return the pack's summed loss, and add `scale` times its gradient to the weights' gradients."""
        with without_cudnn_attention():
            value, seed = self(pack, loss, scale, reuse)
            if seed is not None and seed.requires_grad:  # It needs no gradient when only the head is adapted.
                seed.backward()
        return value

    def forward(self, pack: Pack, loss: Loss, scale: float | None, reuse: Reuse) -> tuple[Tensor, Tensor | None]:
        """Run the model and `loss` on the pack. Return the loss, and a scalar to call `backward()` on.

        The head has already computed the gradient of the loss, times `scale`, with respect to the final hidden states.
        Calling `backward()` on the scalar sends that gradient through the model's layers. If `scale` is None, no
        gradient is computed and the scalar is None.
        """
        with self.autocast():
            features, auxiliary = self.features(pack, reuse)
        head = self._head(features, self.tensor(pack.targets), scale)
        del features
        value = loss(head)
        if scale is None or head.gradient is None:
            return value, None
        # This scalar's gradient with respect to the features is `head.gradient`. With a scalar to start from, neither
        # tensor has to stay alive through the whole backward pass.
        seed = (head.features * head.gradient).sum()
        if auxiliary is not None and self.training:
            # A MoE's auxiliary loss is a mean over the pass, so it counts once for each of its supervised tokens.
            weight = getattr(self._text_config, "router_aux_loss_coef", 0.0) * pack.supervised_tokens
            seed = seed + auxiliary * (weight * scale)
        return value, seed

    def logits(self, features: Tensor) -> Tensor:
        with self.autocast():
            return self._own_head.logits(features)

    def _head(self, features: Tensor, targets: Tensor, scale: float | None) -> Head:
        return Head(self.logits, features, targets, scale, Kernels(self.device, self.precision.compute))

    def features(self, pack: Pack, reuse: Reuse) -> tuple[Tensor, Tensor | None]:
        """Run the decoder on the pack, and return the hidden states that predict its supervised tokens.

        The second result is the router's auxiliary loss for a mixture of experts, and otherwise None. The plain path
        reuses nothing.
        """
        parts = []
        for branch in pack.branches:
            features, output = self._own_head.run(self.tensor(pack.input_ids[branch.path])[None])
            parts.append(features[branch.shared :])
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        return whole.index_select(0, self.tensor(pack.sources)), getattr(output, "aux_loss", None)


class PackedPolicy(Policy):
    """The policy on the fast path. It runs a whole pack at once through fused layers, with the logits in chunks."""

    def __init__(self, model: Any, precision: Precision, kernels: Kernels) -> None:
        super().__init__(model, precision, kernels.device)
        self.kernels, self._packed_head = kernels, PackedHead(self.core)
        prepare_for_packs(self.core, kernels)
        self._is_picked_by_last_layer = getattr(self.layers[-1].forward, "picks_sources", False)

    def logits(self, features: Tensor) -> Tensor:
        return self._packed_head.logits(features)

    def _head(self, features: Tensor, targets: Tensor, scale: float | None) -> Head:
        # A soft cap, or an output layer that is not fused, keeps more tensors of the logits' size.
        is_lean = self._packed_head.is_linear and LAYERS.is_on(self.kernels.plain)
        together = chunks_at_once(self.core.get_output_embeddings().weight, self.kernels) if is_lean else 1
        return Head(self.logits, features, targets, scale, self.kernels, together)

    def features(self, pack: Pack, reuse: Reuse) -> tuple[Tensor, Tensor | None]:
        layout = Layout(pack, self.device, self.kernels.attention, reuse)
        input_ids = self.tensor(pack.input_ids[reuse.skipped :])
        output = self._packed_head.run_decoder(input_ids, layout.positions[reuse.skipped :], layout)
        hidden = output.last_hidden_state.squeeze(0)
        features = hidden if self._is_picked_by_last_layer else hidden.index_select(0, layout.sources)
        return features, self._auxiliary_loss(output)

    def _auxiliary_loss(self, output: Any) -> Tensor | None:
        if not getattr(output, "router_logits", None):
            return None
        balance = balancing_loss_of(self.core)
        experts = output.router_logits[0].shape[-1]
        return balance and balance(output.router_logits, experts, active_experts(self._text_config))


def balancing_loss_of(core: Any) -> Any:
    """Return the function for a MoE's auxiliary loss, or None for a family that balances its experts in another way."""
    return getattr(sys.modules[type(core).__module__], "load_balancing_loss_func", None)


def make_policy(model: Any, precision: Precision, kernels: Kernels) -> Policy:
    kernels = kernels_for(model.config, kernels)
    if why_model_is_plain(model.get_base_model() if isinstance(model, PeftModel) else model, kernels.plain):
        policy = Policy(model, precision, kernels.device, chunks_logits=HEAD.is_on(kernels.plain))
    else:
        policy = PackedPolicy(model, precision, kernels)
    if not SDPA.is_on(kernels.plain):
        set_attention(policy.core, "eager")
    prepare_layers(policy.core, kernels)
    return policy


def kernels_for(config: Any, kernels: Kernels) -> Kernels:
    return replace(kernels, guards_overflow=kernels.dtype == torch.float16 and family_of(config).overflows_fp16)


def prepare_for_packs(core: Any, kernels: Kernels) -> None:
    """Give a model the layers of the fast path, which run many sequences in one row, for training or for sampling."""
    set_attention(core, IMPLEMENTATION)
    pack_recurrent_layers(core, kernels)
    if LAYERS.is_on(kernels.plain):
        family = family_of(core.config)
        fuse(core, family, kernels)
        fuse_hybrid_layers(core, family.class_prefix, kernels)


def prepare_layers(model: Any, kernels: Kernels) -> None:
    """Make the changes to a model that the fast path, the plain path and sampling all need.

    A MoE's experts use grouped matmuls, transformers' own recurrent layers run in plain torch, and large activations
    are kept in fp32 if the model would overflow fp16.
    """
    keep_stock_layers_in_torch(decoder_layers(model))
    # With `sdpa` among the plain kernels, transformers and peft run the experts themselves. They cannot read 4-bit
    # experts, so those are always grouped.
    are_quantized = any(hasattr(experts.down_proj, "packed") for experts in stacked_experts(model).values())
    if are_quantized or SDPA.is_on(kernels.plain):
        group_experts(model, kernels)
    elif stacked_experts(model):
        model.get_decoder().set_experts_implementation("eager")
    if kernels.guards_overflow:
        keep_large_values_in_fp32(model.get_decoder(), list(decoder_layers(model)), kernels.device)
