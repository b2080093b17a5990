"""Multimodal models wrap a text model together with towers for images or sound. snugfit trains only the text model.

It keeps the wrapper's class and drops the towers. Weights and adapters then have the names that servers expect.
"""

import copy
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)
from transformers.initialization import no_init_weights

from snugfit.errors import InputError
from snugfit.model.recurrence.stock_layers import hiding_fla_without_a_card

TEXT_PREFIX = "model.language_model."
TOWERS = r"model\.(?!language_model\.).*"  # This regular expression matches the names of all modules in the towers.


def is_wrapper(config: PreTrainedConfig) -> bool:
    has_text_model = "text_config" in config.sub_configs and not getattr(config, "is_encoder_decoder", False)
    return has_text_model and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


@hiding_fla_without_a_card()
def empty_model(config: PreTrainedConfig, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """Build the model with its weights on the meta device, and without a multimodal model's image or sound layers.

    `options` are passed to transformers' `from_config`.
    """
    kind = AutoModelForImageTextToText if is_wrapper(config) else AutoModelForCausalLM
    try:
        with init_empty_weights(include_buffers=False), no_init_weights():
            model = kind.from_config(copy.deepcopy(config), **options, **({"dtype": dtype} if dtype else {}))
    except Exception as error:  # A model's constructor may raise anything at a config that it does not expect.
        reason = str(error).partition("\n")[0]
        name = config.name_or_path or f"This `{config.model_type}` model"
        raise InputError(f"{name} cannot be built as a causal language model: {reason}") from error
    if is_wrapper(config) and hasattr(model.base_model, "language_model"):
        for name, _ in list(model.base_model.named_children()):
            if name != "language_model":
                setattr(model.base_model, name, None)
    model.tie_weights()
    return model
