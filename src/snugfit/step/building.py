"""Building the learner. The trainer builds it around real weights, and the planner around fake ones."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from snugfit.model.adapters import load_adapter
from snugfit.model.devices import find_device
from snugfit.model.int8.layers import Int8Storing, int8_weights, mark
from snugfit.model.kernel_choice import Kernels
from snugfit.model.loading import load_weights
from snugfit.model.offloading.buses import bus_of
from snugfit.model.offloading.weight_stream import WeightStream
from snugfit.model.policy import Policy, make_policy
from snugfit.model.precision import Precision
from snugfit.model.quantized_shards import QuantizedShards
from snugfit.model.random_models import MadeUpModel
from snugfit.model.torch_compile import compile_pointwise
from snugfit.model.weights.loading_in_turn import Receiver
from snugfit.objectives.objective import objective_class
from snugfit.recipe import Recipe
from snugfit.runs import ModelSource
from snugfit.step.learner import Learner
from snugfit.step.ranks import Ranks
from snugfit.step.settings import Settings


def build_learner(
    model: Any,
    recipe: Recipe,
    settings: Settings,
    ranks: Ranks,
    wrap: Callable[[Any, Precision, Kernels], Policy] = make_policy,
    compiler: Callable[[Any], Any] | None = None,
    quantized: QuantizedShards | None = None,
) -> Learner:
    """Return a learner that trains `model`, which already has its adapter, with the recipe's objective.

    The learner has no optimizer yet. `wrap` makes the policy from the model. `compiler` replaces `torch.compile`: the
    planner passes one that only counts the work of a compiled function. In a sharded run, `quantized` holds this
    process's shards of any weights in 4 or 8 bits.
    """
    precision = Precision.named(settings.precision, settings.method)
    compiler = (compiler or compile_pointwise) if settings.compile else None
    int8 = _passes_that_round(recipe, settings)
    policy = wrap(
        model, precision, Kernels(ranks.device, precision.compute, settings.plain_kernels, compiler, int8=int8)
    )
    if int8 != "none":
        mark(int8_weights(policy.core))
    if settings.sharded:
        from snugfit.model.sharding import shard  # FSDP is slow to import, and most runs do not need it.

        shard(policy, settings.offload_optimizer, quantized)
    return Learner(objective_class(recipe.objective)(policy, recipe), recipe.train, settings, ranks)


def _passes_that_round(recipe: Recipe, settings: Settings) -> str:
    """Return the passes in which frozen layers round their inputs to int8.

    Every objective but a supervised one learns from the difference between two forward passes. Their rounding errors
    would be independent, and larger than that difference, so such an objective rounds only the backward pass's inputs.
    """
    return "backward" if settings.int8 == "all" and not recipe.objective.record.is_supervised else settings.int8


def load_learner(recipe: Recipe, settings: Settings, ranks: Ranks, made_up: MadeUpModel | None = None) -> Learner:
    """Load the recipe's model with its adapter, and return a learner that is ready to train, with an optimizer.

    If `made_up` is given, that random model is loaded instead of the recipe's.
    """
    dtype = Precision.named(settings.precision, settings.method).weights
    source = source_of(recipe, quantized=settings.tuning_method.is_quantized)
    stream = _weight_stream(recipe, settings, ranks)
    quantized = None
    if settings.sharded and (source.quantized or settings.tuning_method.stores_int8):
        quantized = QuantizedShards(torch.device("cpu") if settings.offload_optimizer else ranks.device.place, dtype)
    receiver: Receiver | None = quantized or stream
    if settings.tuning_method.stores_int8:
        receiver = Int8Storing(Kernels(ranks.device, dtype), source.quantized_experts, then=receiver)
    if settings.sharded and not quantized:
        from snugfit.model.sharding import seeming_cast

        # On the CPU and in their stored type, the weights stay memory-mapped until sharding reads each layer.
        model = load_weights(source, find_device(on_cpu=True), None, made_up)
    else:
        model = load_weights(source, ranks.device, dtype, made_up, receiver)
    torch.manual_seed(recipe.seed)
    if recipe.tuning.adapter:
        model = load_adapter(model, recipe.tuning.adapter, train_with=recipe.tuning)
    else:
        with seeming_cast(model, dtype) if settings.sharded and not quantized else nullcontext():
            model = settings.tuning_method.prepare(model, recipe.tuning)
    learner = build_learner(model, recipe, settings, ranks, quantized=quantized)
    if stream:
        stream.follow()
        learner.stream = stream
    kernels = Kernels(ranks.device, learner.policy.precision.compute, settings.plain_kernels)
    learner.objective.load_teacher(settings.teacher_weights or "whole", kernels, made_up)
    learner.create_optimizer()
    return learner


def source_of(recipe: Recipe, quantized: bool = False) -> ModelSource:
    return ModelSource(
        recipe.model,
        recipe.model,
        quantized=quantized,
        double_quant=recipe.tuning.double_quant,
        quantized_experts=recipe.tuning.quantize_experts is not False,
        overrides=recipe.model_overrides,
        trust_remote_code=recipe.trust_remote_code,
    )


def _weight_stream(recipe: Recipe, settings: Settings, ranks: Ranks) -> WeightStream | None:
    if not settings.stream_layers:
        return None
    bus = bus_of(ranks.device, settings.plain_kernels)
    # A stored adapter may replace or resize the embeddings, so they stay on the device for it.
    embeddings = not recipe.tuning.adapter
    return WeightStream(ranks.device, bus, settings.stream_layers, settings.stream_from_disk, embeddings)
