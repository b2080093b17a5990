"""Verify an export by reading it back from disk and comparing it with the trained model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer

from snugfit.console import warn
from snugfit.data.rendering import Renderer
from snugfit.errors import SnugfitError
from snugfit.exporting.config_files import as_list
from snugfit.exporting.four_bit_model import logits_on_4_bits
from snugfit.exporting.merging import TrainedModel
from snugfit.exporting.streamed_model import StreamedModel
from snugfit.model.loading import load_config
from snugfit.model.weights.lazy_tensors import read_checkpoint
from snugfit.runs import read_json_object

ANSWER = "```python\ndef total(values):\n    return sum(values)\n```\n\nThis returns the sum of the values."
QUESTION = [{"role": "user", "content": "Write a short Python function that adds up a list. Answer briefly."}]
# This has what tokenizers disagree about: runs of spaces, tabs, line ends, digits, contractions and non-ASCII letters.
CODE = (
    "class Größe:\n    def f(self, n=12345):\n\n        if n  >= 10_000:  # it's BIG, I'LL say\r\n"
    "\t\treturn [x**2 for x in range(  3)]\n    \n            s = f'{n:>8}' + '名前 é 🐍';\n\n\n  1.5e-07 })\n"
)
CONVERSATIONS = [
    QUESTION,
    [{"role": "system", "content": "You write Python."}, {"role": "user", "content": CODE.strip()}],
    [*QUESTION, {"role": "assistant", "content": ANSWER}, {"role": "user", "content": CODE.strip()}],
]
# Rounding to each type may move the logits by this share of their standard deviation. More means a wrong export.
_TOLERANCES = {"f32": 0.002, "f16": 0.03, "bf16": 0.1, "q8_0": 0.2}
_TOLERANCE_OF_SMALL_TYPES = 0.9


@dataclass
class Verification:
    """These figures compare an export with the trained model, on a short coding question and its answer.

    A figure that was not measured is None, and `unchecked` says why.
    """

    same_token_ids: bool | None = None
    logit_gap: float | None = None
    """This is the largest difference between a logit of the export and the trained model's, both in fp32."""
    tuning_effect: float | None = None
    """This is the largest logit difference between the trained model and its base, to compare `logit_gap` with."""
    top_token_agreement: float | None = None
    """This is the share of positions at which the export and the trained model choose the same next token."""
    stop_probability: float | None = None
    """This is the export's probability of ending its turn after the answer."""
    trained_stop_probability: float | None = None
    llama_cpp: dict[str, Any] | None = None
    """This describes llama.cpp's greedy answer. `tokens` is its length, and `stops` says whether it ended by itself.
    `same_tokens` counts the positions at which the trained model would choose the same token."""
    unchecked: list[str] = field(default_factory=list)
    compared_with_4_bits: bool = False
    """This is true if the trained model in these figures has QLoRA's 4-bit weights, which the export does not."""


def mismatch_error(what: str) -> SnugfitError:
    """Return the error for an export that differs from the trained model in the way that `what` describes."""
    return SnugfitError(f"The export is not the trained model: {what}. It was removed; --no-verify would keep it.")


def probe_ids(renderer: Renderer) -> list[int]:
    """Return the token ids of the sample question, as a chat if the model has a template and otherwise as a comment."""
    if renderer.has_chat_template:
        return list(renderer.prompt_ids(QUESTION))
    return list(renderer.text_ids(f"# {QUESTION[0]['content']}\n"))


def accepted_conversations(tokenizer: Any) -> Iterator[list[dict[str, str]]]:
    """Yield the sample chats that the tokenizer's chat template accepts. Some templates refuse a system message."""
    for messages in CONVERSATIONS if tokenizer.chat_template else []:
        with suppress(TemplateError):
            tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            yield messages


def verify_merged(folder: Path, trained: TrainedModel, dtype: str) -> Verification:
    """Check that the exported folder tokenizes, stops and predicts as the trained model does."""
    renderer, trust = trained.renderer, trained.source.trust_remote_code
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    if tokenizer.encode(CODE) != renderer.tokenizer.encode(CODE):
        raise mismatch_error("its tokenizer splits code differently")
    for messages in accepted_conversations(renderer.tokenizer):
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        if list(ids) != list(renderer.prompt_ids(messages)):
            raise mismatch_error("it turns a chat into other token ids")
    written = read_json_object(folder / "generation_config.json").get("eos_token_id")
    if lost := set(trained.stop_ids) - set(as_list(written)):
        raise mismatch_error(f"it does not stop at the token ids {sorted(lost)}")
    reloaded = StreamedModel(load_config(str(folder), {}, trust), read_checkpoint(str(folder)), trust)
    return replace(compare_logits(reloaded, trained, dtype), same_token_ids=True)


def compare_logits(export: StreamedModel, trained: TrainedModel, dtype: str) -> Verification:
    """Compare the two models' logits on a sample chat, and raise if they differ by more than rounding explains."""
    found, renderer, stops = Verification(), trained.renderer, trained.stop_ids
    if export.missing:
        raise mismatch_error(f"it has no tensor that fits {export.missing[0]}")
    ids = probe_ids(renderer) + renderer.tokenizer.encode(ANSWER, add_special_tokens=False)
    ids = ids[-getattr(trained.config.get_text_config(), "max_position_embeddings", len(ids)) :]
    expected = trained.logits(ids)
    if not expected.isfinite().all():
        return Verification(unchecked=["logits and stopping: the trained model gives no finite logits when streamed"])
    actual = export.logits(ids)
    error = spread(actual - expected) / max(spread(expected), 1e-9)
    if not error <= tolerance(dtype):
        raise mismatch_error(f"its logits are off by {error:.1%} of their spread, too much for rounding to {dtype}")

    known = trained.base.weights[trained.base.embedding_name].shape[0]
    if trained.source.adapter and max(ids) >= known:
        found.unchecked.append("how far the tuning moved the logits: the base lacks tokens that the chat uses")
    elif trained.source.adapter:
        effect = expected[:, :known] - trained.base.logits(ids)[:, : expected.shape[1]]
        found.tuning_effect = effect.abs().max().item()
        if 0 < spread(effect) < 2 * spread(actual - expected):
            warn(f"Rounding to {dtype} moves the logits nearly as much as the tuning did. Try a wider --dtype.")
    unquantized_stop_probability = expected[-1].softmax(-1)[stops].sum().item()
    if trained.source.quantized and find_spec("bitsandbytes"):
        expected, found.compared_with_4_bits = logits_on_4_bits(trained, ids), True
    elif trained.source.quantized:
        found.unchecked.append("the gap to the 4-bit model that was trained: bitsandbytes is not installed")
    found.logit_gap = (actual - expected).abs().max().item()
    found.top_token_agreement = (actual.argmax(-1) == expected.argmax(-1)).float().mean().item()
    found.stop_probability = actual[-1].softmax(-1)[stops].sum().item()
    found.trained_stop_probability = expected[-1].softmax(-1)[stops].sum().item()
    if found.stop_probability < unquantized_stop_probability - 0.25:
        warn(f"In {dtype} the model is much less likely to end its turn. Try a wider --dtype.")
    elif found.stop_probability < found.trained_stop_probability - 0.25:
        warn(
            "The export is much less likely to end its turn than the 4-bit model that was trained. To keep that model, "
            "serve the adapter on the 4-bit base."
        )
    return found


def tolerance(dtype: str) -> float:
    return _TOLERANCES.get(dtype, _TOLERANCE_OF_SMALL_TYPES)


def spread(logits: torch.Tensor) -> float:
    """Return the standard deviation of the logits over the vocabulary, as a root mean square over the positions."""
    # The mean is left out, because adding a constant to a position's logits changes no probability.
    return logits.var(-1).mean().sqrt().item()


def findings(found: Verification) -> list[tuple[str, str]]:
    """Return the verification's results as labelled lines."""
    lines = []
    if found.same_token_ids is not None:
        lines.append(("token ids", f"{'the same as' if found.same_token_ids else 'NOT the same as'} in training"))
    if found.logit_gap is not None:
        scale = "" if found.tuning_effect is None else f"; the tuning moved them by up to {found.tuning_effect:.2g}"
        lines += [
            ("logits", f"within {found.logit_gap:.2g} of the trained model's{scale}"),
            ("next token", f"the same at {found.top_token_agreement:.0%} of positions"),
            (
                "end token",
                f"its probability after one test answer is {found.stop_probability:.1%} in the export, "
                f"and {found.trained_stop_probability:.1%} in the trained model",
            ),
        ]
    if found.compared_with_4_bits:
        lines.append(("4 bits", "the trained model's base had 4 bits, so these gaps include the effect of quantizing"))
    if answer := found.llama_cpp:
        ending = "it stops by itself" if answer["stops"] else "it had not stopped by then"
        lines.append(("llama.cpp", f"{answer['same_tokens']} of {answer['tokens']} greedy tokens agree; {ending}"))
    return lines + [("not checked", reason) for reason in found.unchecked]
