"""Checking on a device that the fast kernels give the same results as their plain versions, before a run uses them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from snugfit.console import warn
from snugfit.data.sample import Sample
from snugfit.errors import SnugfitError
from snugfit.model.devices import Device
from snugfit.model.dimensions import active_experts, layer_shapes
from snugfit.model.families import why_plain
from snugfit.model.fast_kernels import ATTENTION, COMPILE, FAST_KERNELS, KEEPING, PACKING, SDPA, FastKernel, KernelUse
from snugfit.model.library_internals import without_optional_recurrence_kernel
from snugfit.model.packing_trial import first_line, gradient_gap
from snugfit.model.random_models import SMALL_VOCABULARY, small_model_like
from snugfit.model.torch_compile import should_compile
from snugfit.objectives.objective import objective_class
from snugfit.objectives.responses import attempts_in
from snugfit.recipe import Recipe
from snugfit.step.building import load_learner
from snugfit.step.ranks import Ranks
from snugfit.step.settings import Settings

# The largest relative error in the loss, or in one weight's gradient, that counts as rounding. docs/checking.md gives
# the basis.
TOLERANCES = {"fp32": 0.002, "fp16": 0.02, "bf16": 0.1, "bf16-pure": 0.1}
INT8_TOLERANCE = 0.3  # This replaces those for a step in int8, whose rounding is coarser.
# The rows of the test step, each as (first token, length of the shared prompt, length of its own text). The first three
# share a prompt. With the fourth they fill one pass, which is longer than one tile of the MLP, and the fifth gets a
# pass to itself.
_ROWS = [(1, 200, 300), (1, 200, 130), (1, 200, 20), (2, 0, 400), (3, 0, 170)]
# On a card, two more rows share a prompt but each need a pass to themselves, so the prompt is kept between passes.
_ROWS_UNDER_A_KEPT_PREFIX = [(0, 500, 400), (0, 500, 420)]
_TOKENS_IN_A_PASS = 1100
# The fast kernels that `fit.plain_kernels` does not name, each with the recipe keys that turn it off.
KEYS_TO_SWITCH_OFF = {kernel.name: kernel.own_keys for kernel in FAST_KERNELS if kernel.own_keys}


@dataclass(frozen=True)
class _Outcome:
    loss: float
    gradients: list[Tensor]


class Comparison:
    """Tests the fast kernels by comparing one step's loss and gradients with those of the plain path.

    Both steps run on a small random model that resembles the model of `config`. The plain path, which is the reference,
    uses transformers' own layers and eager attention, on one row at a time.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        method: str,
        precision: str,
        device: Device,
        objective: str = "sft",
        dropout: float = 0,
    ) -> None:
        self._model, self._device = small_model_like(config), device
        self.tolerance = TOLERANCES[precision]
        self._settings = Settings(method, precision, 1, 0, share_prefixes=False)
        # A dropout this small runs the code for dropout, but drops nothing.
        keys = {"tuning.dropout": min(dropout, 1e-9), "train.max_grad_norm": 0, "objective.name": objective}
        self._recipe = Recipe(model="a random model", output="nowhere").replace(keys)
        if self._recipe.objective.samples:
            self._recipe = self._recipe.replace({"objective.group_size": 2, "objective.max_new_tokens": 40})

    @cached_property
    def reference(self) -> _Outcome:
        return self._step(replace(self._settings, plain_kernels=(SDPA.name,)))

    def gap(
        self, plain_kernels: tuple[str, ...] = (), compiled: bool = False, keeping: bool = True, int8: str = "none"
    ) -> float:
        """Take one step with the fast kernels, and return how much it differs from the plain path's step.

        The result is the largest relative error in the loss, or in any one weight's gradient. The fast kernels named in
        `plain_kernels` are turned off for this step, and `compiled` turns `torch.compile` on. With `keeping`, the step
        also tests `fit.keep_attention` and `fit.keep_prefix`. `int8` is the step's `train.int8`.
        """
        settings = replace(self._settings, plain_kernels=plain_kernels, compile=compiled, recompute_layers=1, int8=int8)
        if not why_plain(self._model.config, plain_kernels):
            settings = replace(settings, micro_batch_tokens=_TOKENS_IN_A_PASS, share_prefixes=True)
            settings = replace(settings, keep_prefix=keeping, keep_attention=keeping and ATTENTION.is_on(plain_kernels))
        if self._device.has_own_memory:  # Test the background copies too: offload an activation, and stream a layer.
            settings = replace(settings, offload=True, stream_layers=int(settings.can_stream))
        expected, found = self.reference, self._step(settings)
        worst = gradient_gap(found.gradients, expected.gradients)
        return max(worst, abs(found.loss - expected.loss) / max(1.0, abs(expected.loss)))

    def has_reference(self) -> bool:
        try:
            return bool(self.reference)
        except Exception:  # For example, bitsandbytes may be installed without its library for this card.
            return False

    def why_untrusted(
        self, plain_kernels: tuple[str, ...], compiled: bool, keeping: bool, int8: str = "none"
    ) -> str | None:
        try:
            gap = self.gap(plain_kernels, compiled, keeping, int8)
        except Exception as error:  # a kernel that is missing or broken may raise anything
            return f"fail with {first_line(error)}"
        tolerance = self.tolerance if int8 == "none" else INT8_TOLERANCE
        return None if gap <= tolerance else f"differ from the plain path by {gap:.0%}"

    def _step(self, settings: Settings) -> _Outcome:
        learner = load_learner(self._recipe, settings, Ranks(self._device), self._model)
        # A new adapter's B is zero, which would make the gradient of its A zero.
        if settings.tuning_method.has_adapter:
            generator = torch.Generator().manual_seed(0)
            for name, weight in learner.weights.items():
                spread = weight.shape[-1] ** -0.5 * (0.1 if "lora_B" in name else 1)
                weight.data.copy_(spread * torch.randn(weight.shape, generator=generator))
        if learner.loss_scale:
            learner.loss_scale.value = 1.0  # an overflow would look like a wrong kernel
        with without_optional_recurrence_kernel(learner.policy.core):
            result = learner.compute_gradients(self._samples)
        if result.loss is None or result.skipped:
            raise FloatingPointError(result.skipped)
        return _Outcome(result.loss, [weight.grad.float().cpu() for weight in learner.weights.values()])  # type: ignore[union-attr]

    @cached_property
    def _samples(self) -> list[Sample]:
        objective = self._recipe.objective
        samples: list[Sample] = []
        rows = _ROWS + _ROWS_UNDER_A_KEPT_PREFIX if self._device.is_accelerator else _ROWS
        for number, (first, shared, own) in enumerate(rows):
            draws = (
                np.random.RandomState(seed).randint(SMALL_VOCABULARY - 1, size=size)
                for seed, size in ((0, shared), (number + 1, own))
            )
            ids = np.concatenate([[first], *draws]).astype(np.int32)
            row = (Sample(ids, np.arange(len(ids)) >= len(ids) - own // 2),)
            samples += objective_class(objective).largest_samples(row, objective)
        # The made-up responses get the sampling probabilities that a random model would have given them.
        for sample in attempts_in(samples):
            sample.sampler_log_probs.fill(-np.log(SMALL_VOCABULARY))
        return samples


def kernels_to_replace(
    recipe: Recipe, config: PreTrainedConfig, methods: Sequence[str], precision: str, device: Device
) -> tuple[str, ...]:
    """Test the fast kernels on `device`, and return the names of those that the run must replace with plain ones.

    The result is empty if all the kernels give correct results. Otherwise it is the cheapest set whose replacement
    makes them correct, on top of those that `fit.plain_kernels` already names, and the user is warned. If no
    replacement helps, this raises an error.
    """
    fit = recipe.fit
    if why_plain(config) or not SDPA.is_on(fit.plain_kernels):
        return ()
    comparisons = [Comparison(config, method, precision, device, dropout=recipe.tuning.dropout) for method in methods]
    # With tuning.method=auto, QLoRA is only a fallback. If even its plain path cannot run, it is not compared, since
    # that matters only if the plan chooses it.
    comparisons[1:] = [comparison for comparison in comparisons[1:] if comparison.has_reference()]

    def why_untrusted(replaced: tuple[FastKernel, ...]) -> str | None:
        plain = fit.plain_kernels + tuple(kernel.name for kernel in replaced if not kernel.own_keys)
        compiled = should_compile(fit.compile, config, plain, device, precision) and COMPILE not in replaced
        keeping = (fit.keep_attention or fit.keep_prefix) and KEEPING not in replaced
        return next(filter(None, (one.why_untrusted(plain, compiled, keeping) for one in comparisons)), None)

    if not (problem := why_untrusted(())):
        return ()
    compiles = should_compile(fit.compile, config, fit.plain_kernels, device, precision)
    for replaced in _replacements(config, compiles, device):
        if not why_untrusted(replaced):
            warn(
                f"On {device.name}, in {precision}, the fast kernels {problem}. In this run "
                f"{', and '.join(kernel.twin for kernel in replaced)}. That is slower, and the plan allows for it. "
                "Please report this, with the table from `snugfit check`."
            )
            return tuple(kernel.name for kernel in replaced)
    raise SnugfitError(
        f"On {device.name}, in {precision}, the fast kernels {problem}, and no plainer ones work after that. "
        "A kernel that crashes can leave the device unusable, so try fit.plain_kernels=attention, and then "
        "fit.plain_kernels=sdpa. `snugfit check` tests the device and its libraries."
    )


def _replacements(config: PreTrainedConfig, compiled: bool, device: Device) -> list[tuple[FastKernel, ...]]:
    """Return sets of fast kernels to try turning off after a wrong result, the least costly in speed first."""
    has_recurrence = any(layer.state for layer in layer_shapes(config))
    use = KernelUse(compiled, has_recurrence, active_experts(config) > 1, device.has_own_memory)
    suspects = [kernel for kernel in FAST_KERNELS if kernel.is_compared(use)]
    singles, leaving_the_fast_path = [(kernel,) for kernel in suspects], suspects.index(PACKING)
    # Several kernels may be wrong at once. Without the fused layers, nothing is compiled in any case.
    together = tuple(kernel for kernel in suspects[:leaving_the_fast_path] if kernel is not COMPILE)
    return [*singles[:leaving_the_fast_path], together, *singles[leaving_the_fast_path:]]
