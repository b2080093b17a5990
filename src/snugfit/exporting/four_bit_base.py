"""Choose the base that a QLoRA adapter is merged into: the original one, or the 4-bit one that it was trained on.

The original base is free of the damage that 4 bits do. But an adapter partly learns to make up for that damage, and
can be much worse without it. Which effect is larger depends on the run, so both merges are measured.
"""

from dataclasses import replace
from functools import lru_cache, partial

import torch

from snugfit.console import note
from snugfit.exporting.gain_and_update import token_losses
from snugfit.exporting.merging import TrainedModel
from snugfit.extras import require
from snugfit.model.devices import find_device
from snugfit.model.four_bit_values import values_in_nf4
from snugfit.model.precision import DTYPES
from snugfit.model.weights.lazy_tensors import LazyTensor


def choose_base(trained: TrainedModel) -> dict[str, float] | None:
    """Choose whether a QLoRA adapter is merged into the original base or the 4-bit one, and set `trained` to that.

    The base with the lower loss on the run's sample rows wins, and both losses are returned.

    Without answers to measure a loss on, the result is None, and the base is the 4-bit one, as in training.
    """
    if not (rounded := four_bit_weights(trained)):
        return None
    if not any(text.preference for text in trained.scored_texts):
        trained.use_base_weights(rounded)
        return None

    note("Measuring the adapter on the original base, and on the 4-bit base that it was trained on")
    logits = {"original": trained.scored_logits}
    trained.use_base_weights(rounded)
    logits["4bit"] = trained.scored_logits
    losses = {base: token_losses(logits[base], trained.scored_texts).mean().item() for base in logits}
    if losses["original"] < losses["4bit"]:
        trained.use_base_weights({})
        trained.scored_logits = logits["original"]
    return losses


def four_bit_weights(trained: TrainedModel) -> dict[str, LazyTensor]:
    """Return the base's matrices that training quantized to NF4, with the values that it then computed with."""
    source, base = trained.source, trained.base
    names = list(base.experts) if source.quantized_experts else []
    if trained.stored_format != "bnb4":  # Training takes the linear layers of a base in 4 bits as they are.
        names += base.linears
    originals = {name: base.weights[name] for name in names if name not in trained.replaced}
    if not originals:
        return {}
    require("bitsandbytes", purpose="Exporting a QLoRA run")
    device, dtype = find_device().place, DTYPES.get(source.run.recipe().train.precision) if source.run else None

    @lru_cache(maxsize=1)
    def rounded(name: str) -> torch.Tensor:
        weight = originals[name].whole().to(device, dtype or originals[name].dtype)
        return values_in_nf4(weight, (base.linears | base.experts)[name], source.double_quant).cpu()

    return {
        name: replace(weight, rows=partial(lambda name, rows: rounded(name)[rows], name))
        for name, weight in originals.items()
    }
