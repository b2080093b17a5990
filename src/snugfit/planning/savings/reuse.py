"""Saving memory by computing again two results that a run would otherwise keep: attention's output, and a prefix."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from snugfit.model.dimensions import has_dropout, layer_shapes
from snugfit.model.fast_kernels import ATTENTION
from snugfit.model.loading import load_config
from snugfit.model.survey import LayerShape
from snugfit.objectives.objective import objective_class
from snugfit.objectives.teachers import teacher_source
from snugfit.planning.meta_model import MetaModel
from snugfit.planning.savings.saving import SwitchingOff
from snugfit.recipe import Recipe
from snugfit.step.settings import Settings

# A search asks hundreds of times, and reading a teacher's config may take a request to the Hub.
_TEACHERS_LAYERS: WeakKeyDictionary[MetaModel, list[LayerShape]] = WeakKeyDictionary()


class DroppingAttention(SwitchingOff):
    key = "keep_attention"
    when_on = "attention's output kept"


class DroppingPrefix(SwitchingOff):
    key = "keep_prefix"
    when_on = "prefix kept between passes"


def can_keep_attention(recipe: Recipe, model: MetaModel, settings: Settings) -> bool:
    """Return whether the model and the recipe allow attention's output to be kept instead of recomputed.

    The caller must also check that the device has a fused attention kernel.
    """
    config = model.text_config
    is_plain = model.why_plain or not ATTENTION.is_on(settings.plain_kernels)
    is_unsuited = is_plain or has_dropout(config) or getattr(config, "attn_logit_softcapping", None)
    return recipe.fit.keep_attention and not is_unsuited and settings.recompute_span == 1


def can_keep_prefix(recipe: Recipe, model: MetaModel, settings: Settings) -> bool:
    # With dropout, the prefix would not be the same in each pass.
    is_random = recipe.objective.record.is_supervised and (recipe.tuning.dropout or has_dropout(model.config))
    if not (recipe.fit.keep_prefix and settings.share_prefixes) or settings.sharded or is_random:
        return False
    # A pass that skips the prefix runs backward through every layer, so the trace must have done that too.
    return any(weight.trained and weight.layer == 0 for weight in model.weights)


def kept_prefix_bytes(model: MetaModel, length: int, element_bytes: int, token_bytes: int) -> int:
    """Return the extra bytes that a pass needs if a shared prefix of `length` tokens is kept between passes.

    They hold the prefix's keys, values and recurrent states, their gradients, and the extra tokens that read those
    states. A reference or a teacher keeps a prefix of its own, which has no gradients. `element_bytes` is the size of
    one element of a key, and `token_bytes` of one token's activations.
    """
    own = _recorded_bytes(model.layer_shapes, length, element_bytes)
    frozen = _recorded_bytes(_layers_of_second_model(model), length, element_bytes)
    return 2 * own + frozen + token_bytes * getattr(model.text_config, "linear_key_head_dim", 0)


def _recorded_bytes(layers: Sequence[LayerShape], length: int, element_bytes: int) -> int:
    return sum(2 * layer.key_heads * layer.head_size * length * element_bytes + 4 * layer.state for layer in layers)


def _layers_of_second_model(model: MetaModel) -> Sequence[LayerShape]:
    """Return the layers of the reference or the teacher that runs in this process. There are none without one."""
    recipe = model.recipe
    if not recipe.objective.local_teacher:
        overhead = objective_class(recipe.objective).overhead(recipe, model.trained_parameters, weight_bytes=0)
        return model.layer_shapes if overhead.has_second_pass else ()
    if model not in _TEACHERS_LAYERS:
        source = teacher_source(recipe)
        _TEACHERS_LAYERS[model] = layer_shapes(load_config(source.base, source.overrides, source.trust_remote_code))
    return _TEACHERS_LAYERS[model]
