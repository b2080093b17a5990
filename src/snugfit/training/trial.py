"""The trial before a run. It checks on this device and on the user's rows that the plan's int8 is faster and close.

The planner chooses `train.int8` from predicted speeds, and loads no weights. The trial measures, and has the run
planned again with less int8 if the choice has not earned its place. It also measures what QLoRA's 4 bits cost.
"""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec

from transformers import PreTrainedConfig

from snugfit.console import note, warn
from snugfit.data.store import Split
from snugfit.errors import SnugfitError
from snugfit.model.devices import Device, is_out_of_memory
from snugfit.model.families import family_of, why_plain
from snugfit.model.fast_kernels import INT8
from snugfit.model.weights.dequantizing import stored_format
from snugfit.planning.int8_model import WORTH_ROUNDING
from snugfit.planning.plans import Plan
from snugfit.recipe import Recipe
from snugfit.step.closeness import divergence
from snugfit.step.comparing import Comparison
from snugfit.step.int8_speed import int8_speedup
from snugfit.step.settings import Settings
from snugfit.training.memory_cap import MemoryCap

MOST_DIVERGENCE = 0.01  # in nats for a token. docs/int8.md gives the basis.


@dataclass
class Trial:
    config: PreTrainedConfig
    rows: Split
    device: Device
    plan_for: Callable[[Recipe], Plan]
    figures: dict[str, float] = field(default_factory=dict)

    def earned_plan(self, recipe: Recipe, is_new: bool) -> Plan:
        """Return the plan for `recipe` with as much int8 as has passed the trial, and with the trial's figures.

        A run that is not new has had its trial, so only its kernels are tested again.
        """
        is_open, plan = recipe.train.int8 == "auto", self.plan_for(recipe)
        if plan.fits and (trusting := self._with_working_kernels(recipe, plan.run_settings())) != recipe:
            recipe, plan = trusting, self.plan_for(trusting)
        while is_open and plan.fits and (reason := self._why_unearned(recipe, plan)):
            plainer = self._plainer_plan(recipe, plan)
            if self._is_needed_to_fit(recipe, plan, plainer):
                note(f"With train.int8=all {reason}, but it is kept, since the model does not fit in 16 bits.")
                break
            note(f"With train.int8={plan.settings['int8']} {reason}, so this run uses {plainer.settings['int8']}.")
            plan = plainer
        if is_new and plan.fits and plan.run_settings().tuning_method.is_quantized:
            self._divergence("nf4", recipe, plan.run_settings())
        # JSON has no NaN.
        return replace(plan, trial={name: value for name, value in self.figures.items() if math.isfinite(value)})

    def _plainer_plan(self, recipe: Recipe, plan: Plan) -> Plan:
        """Return the plan with the next less int8. `backward` needs more memory than `none`, so it may be skipped."""
        if plan.settings["int8"] == "all":
            plainer = self.plan_for(recipe.replace({"train.int8": "backward"}))
            is_alike = plainer.fits and plainer.settings["method"] == plan.settings["method"]
            if is_alike and plainer.settings["stream_layers"] <= plan.settings["stream_layers"]:
                return plainer
        return self.plan_for(recipe.replace({"train.int8": "none"}))

    def _with_working_kernels(self, recipe: Recipe, settings: Settings) -> Recipe:
        """Compare a step in int8 with the plain path's, and return the recipe without whatever makes it wrong."""
        if settings.int8 == "none":
            return recipe
        comparison = Comparison(self.config, settings.method, settings.precision, self.device)
        plain, keeping = settings.plain_kernels, settings.keep_attention or settings.keep_prefix
        if not (problem := comparison.why_untrusted(plain, settings.compile, keeping, settings.int8)):
            return recipe
        problem = f"On {self.device.name}, in {settings.precision}, the int8 kernels {problem}."
        if not comparison.why_untrusted((*plain, INT8.name), settings.compile, keeping, settings.int8):
            warn(f"{problem} In this run {INT8.twin}. Please report this, with the table from `snugfit check`.")
            return recipe.replace({"fit.plain_kernels": (*plain, INT8.name)})
        if recipe.train.int8 != "auto":
            raise SnugfitError(f"{problem} Set train.int8=none.")
        warn(f"{problem} This run does without them. Please report this, with the table from `snugfit check`.")
        return recipe.replace({"train.int8": "none"})

    def _why_unearned(self, recipe: Recipe, plan: Plan) -> str | None:
        settings = plan.run_settings()
        if settings.int8 == "none":
            return None
        # The timed layers may not fit within a limit that needs streaming, and copies set such a run's pace.
        if not settings.stream_layers:
            speedup = self._measured(f"{settings.int8}_speedup", partial(self._speedup, recipe, plan))
            if speedup < WORTH_ROUNDING:
                return f"a layer is only {speedup:.2f} times as fast here"
        moved = self._divergence("int8", recipe, settings) if settings.int8 == "all" else 0
        if math.isnan(moved):
            return "the change in the model's predictions could not be measured"
        if moved > MOST_DIVERGENCE:
            return f"the model's predictions move by a KL of {moved:.2g}, which is more than {MOST_DIVERGENCE}"
        return None

    def _speedup(self, recipe: Recipe, plan: Plan) -> float:
        """Time int8 with the limit and the allocator's settings of the run. On a CPU, they change the ratio."""
        cap = MemoryCap(self.device, plan.available_bytes, plan.context_bytes, plan.headroom_bytes)
        cap.reuse_freed_memory(below=plan.reuse_below_bytes)
        try:
            return int8_speedup(recipe, self.config, plan.run_settings(), self.device)
        finally:
            cap.lift()

    def _is_needed_to_fit(self, recipe: Recipe, plan: Plan, plainer: Plan) -> bool:
        """Return whether the `plan` with an int8 base beats the `plainer` one, which may not fit in 16 bits."""
        settings, other = plan.run_settings(), plainer.run_settings()
        if not settings.tuning_method.stores_int8:
            return False
        # A figure that could not be measured is NaN, and does not count against int8.
        in_int8 = self._divergence("int8", recipe, settings)
        if plainer.fits and other.tuning_method.is_quantized:
            return not in_int8 > self._divergence("nf4", recipe, other)
        return not in_int8 > MOST_DIVERGENCE and (not plainer.fits or other.stream_layers > settings.stream_layers)

    def _divergence(self, name: str, recipe: Recipe, settings: Settings) -> float:
        """Return the KL from the exact model to its variant in "int8" or "nf4", or NaN if that cannot be measured."""
        is_on_the_fast_path = family_of(self.config).packs and not why_plain(self.config, settings.plain_kernels)
        can_quantize = stored_format(self.config) != "bnb4" and find_spec("bitsandbytes")
        if not is_on_the_fast_path or (name == "nf4" and not can_quantize):
            return math.nan
        return self._measured(f"{name}_divergence", partial(divergence, name, recipe, settings, self.rows, self.device))

    def _measured(self, name: str, measure: Callable[[], float]) -> float:
        """Return the figure `name`, which is measured only once. It is NaN if that runs out of memory."""
        if name not in self.figures:
            try:
                self.figures[name] = measure()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                warn(f"The trial before the run does not have the memory to measure {name}.")
                self.figures[name] = math.nan
            gc.collect()
            if self.device.is_accelerator:
                self.device.backend.empty_cache()
        return self.figures[name]
