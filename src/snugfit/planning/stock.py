"""Planning the same job as plain transformers and peft would run it, for `plan --stock`.

snugfit never trains this way. These classes imitate the memory use of such a "stock" training step, so that the planner
can trace it like snugfit's own. It has fewer settings to choose from.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from snugfit.model.attention.dispatch import set_attention
from snugfit.model.attention.layout import NO_REUSE, Attention, Reuse
from snugfit.model.devices import Device
from snugfit.model.head import Loss
from snugfit.model.kernel_choice import Kernels
from snugfit.model.packing import Pack
from snugfit.model.policy import Policy
from snugfit.model.precision import Precision
from snugfit.planning.companion import Phase
from snugfit.planning.fitting import Fitter
from snugfit.planning.hardware import Target
from snugfit.planning.memory_model import MemoryModel
from snugfit.planning.savings.ladder import RECOMPUTING
from snugfit.planning.savings.saving import Saving
from snugfit.planning.tracing import Stage, Tracer
from snugfit.planning.workload import Rows, Workload
from snugfit.recipe import Recipe
from snugfit.recipe.units import format_size
from snugfit.step.settings import Settings


class StockPolicy(Policy):
    """Imitates a training pass of plain transformers and peft, so that `plan --stock` can trace its memory and work.

    It gives the model a padded batch with labels, as `Trainer` does. The model then computes the loss itself, from the
    logits of all tokens at once.
    """

    def __init__(self, model: Any, precision: Precision, device: Device, rows: int, autocast: bool) -> None:
        super().__init__(model, precision, device)
        self._rows, self._autocast = rows, autocast and precision.compute != torch.float32
        # FlashAttention computes in 16 bits, and takes grouped-query keys without repeating them for each head.
        flash = device.kind != "cuda" or device.has_flash_attention
        name = "snugfit_stock_grouped" if flash else "snugfit_stock"
        AttentionInterface.register(name, partial(_linear_memory_attention, precision.compute if flash else None))
        set_attention(self.core, name)

    def accumulate(self, pack: Pack, loss: Loss, scale: float, reuse: Reuse = NO_REUSE) -> Tensor:
        ids = self.tensor(pack.input_ids).view(self._rows, -1)
        with torch.autocast("cpu", self.precision.compute, enabled=self._autocast):
            output = self.core(input_ids=ids, labels=ids, use_cache=False)
        output.loss.backward()  # The logits are still alive in `output`.
        return output.loss


def _linear_memory_attention(
    flash_type: torch.dtype | None, _module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    given = value.dtype
    if not flash_type:
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    query, key, value = (tensor.to(flash_type or given) for tensor in (query, key, value))
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return output.transpose(1, 2).to(given).contiguous(), None


@dataclass
class StockTracer(Tracer):
    """Traces a training pass of plain transformers and peft, on a batch of `micro_batch` rows."""

    micro_batch: int
    autocast: bool

    def precision(self, settings: Settings) -> Precision:
        named = super().precision(settings)
        if settings.tuning_method.is_quantized:  # peft's k-bit preparation puts all that is not quantized into fp32.
            return Precision(torch.float32, named.compute)
        return named if self.autocast else Precision(named.compute, named.compute)

    def attention(self, settings: Settings) -> Attention:
        return "strips"  # Stock training computes no attention twice, and the time model assumes the same of strips.

    def make_policy(self, settings: Settings, model: Any, _: Precision, kernels: Kernels) -> Policy:
        return StockPolicy(model, self.precision(settings), self.device, self.micro_batch, self.autocast)

    def path_remarks(self, settings: Settings) -> Iterator[str]:
        logits = 4 * settings.micro_batch_tokens * self.model.text_config.vocab_size
        yield f"Plain training holds a pass's logits several times over: {format_size(logits, 1)} each in fp32."


class StockMemory(MemoryModel):
    """Predicts the memory of plain transformers and peft, with torch's default AdamW and gradients freed each step."""

    _tracer: StockTracer

    def _optimizer_bytes(self, settings: Settings) -> int:
        return 2 * self._bytes(self._trained, settings)

    def _share_of_gradients(self, stage: Stage) -> float:
        # With one pass in a step, a layer has no gradients until the backward pass reaches it.
        if self._recipe.train.batch_size > self._tracer.micro_batch * self._target.count:
            return 1.0
        return 1 - (stage.layer or 0) / self._model.layer_count if stage.phase == "backward" else 0.0

    def _outside_passes(self, settings: Settings, resident: dict[str, int]) -> Iterable[Phase]:
        # torch's default AdamW makes a temporary copy of all its second moments, to take their square roots.
        yield "the optimizer step", resident | {"optimizer": resident["optimizer"] + resident["gradients"]}
        yield self._saving(settings, resident)


class StockFitter(Fitter):
    """Searches for the fastest settings with which a run fits if plain transformers and peft train it.

    The only choices are the tuning method, the sharding, and gradient checkpointing on all layers or on none.
    """

    memory_model = StockMemory
    tracer: StockTracer

    @classmethod
    def padded(cls, recipe: Recipe, tracer: StockTracer, workload: Workload, target: Target) -> Fitter:
        """Return a search for settings in which rows are padded to `data.max_length`, as in plain transformers.

        The batch size is rounded up to a whole number of passes.
        """
        rows_in_a_pass = tracer.micro_batch * target.count
        batch_size = -(-recipe.train.batch_size // rows_in_a_pass) * rows_in_a_pass
        plain = {"train.int8": "none", "fit.compile": False, "fit.keep_attention": False}
        recipe = recipe.replace({"train.batch_size": batch_size} | plain)
        rows = Rows.alike(max(len(workload.train.lengths), batch_size), recipe.data.max_length)
        return cls(recipe, tracer, Workload(recipe, rows), target)

    def _choices(self, saving: Saving, settings: Settings) -> list[Settings]:
        first, *others = super()._choices(saving, settings)
        return [first, *others[-1:]] if saving is RECOMPUTING else [first]

    def _with_room_to_spare(self, fastest: Settings) -> Settings:
        return fastest

    def _with_budget(self, settings: Settings, budget: int) -> Settings:
        return replace(settings, micro_batch_tokens=budget, share_prefixes=False)

    def _budgets(self) -> list[int]:
        return [self.tracer.micro_batch * self.recipe.data.max_length]
