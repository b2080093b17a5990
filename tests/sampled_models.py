"""Tiny models with an adapter, for tests of sampling."""

import peft
import torch
from tiny import own_class, tiny_config


def adapted(family="qwen3", targets="all-linear", **changes):
    torch.manual_seed(0)
    config = tiny_config(family, initializer_range=0.2, **changes)
    model = own_class(config).from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight) + 0.1 * name.endswith("bias")
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config).eval().get_base_model()


def count_tokens(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    return counts
