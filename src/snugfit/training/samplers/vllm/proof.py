"""Checking that a vLLM server has the trainer's weights and the right settings, by comparing log-probabilities."""

import numpy as np
from numpy.typing import NDArray

from snugfit.console import warn
from snugfit.data.sample import Sample
from snugfit.errors import InputError
from snugfit.model.packing import make_packs
from snugfit.sampling.vllm_client import ServedWeights, VllmClient
from snugfit.step.learner import Learner

PROMPT_TOKENS, PROBE_TOKENS = 96, 32
# The largest mean difference of log-probabilities that rounding can explain, and that a 4-bit base can explain.
_MOST_GAP = {"fp32": 0.01, "fp16": 0.05, "bf16": 0.15, "bf16-pure": 0.15}
_MOST_GAP_OF_QUANTIZING = 1.0
# An update may move the log-probabilities by less than that gap. But a server that has missed it does not move at all.
_LEAST_MOVE, _LEAST_SHARE_OF_MOVE = 1e-4, 0.05


class ServerProof:
    """Checks that a vLLM server has the trainer's weights, by comparing their log-probabilities on a test sequence.

    That sequence, the probe, is the end of a training prompt followed by tokens that the server sampled.
    """

    def __init__(self, learner: Learner, prompt: list[int], temperature: float) -> None:
        self._learner, self._prompt, self._temperature = learner, prompt[-PROMPT_TOKENS:], temperature
        self._ids: list[int] = []
        self._before: tuple[NDArray[np.float64], NDArray[np.float64]] | None = None
        self.has_other_base = False  # whether the server has the unquantized base of a QLoRA run

    def check(self, client: VllmClient, weights: ServedWeights) -> None:
        """Raise an `InputError` unless the server's `weights` are those that the trainer has now."""
        sampled = None if self._ids else self._sample_probe(client, weights)
        served = np.array(client.wait_for(lambda: client.score(weights, self._ids, len(self._prompt))))
        own = self._own_log_probs(1.0)
        if self._before:
            moved = _gap(own, self._before[0])
            if moved > _LEAST_MOVE and _gap(served, self._before[1]) < _LEAST_SHARE_OF_MOVE * moved:
                raise InputError(
                    f"{client.url} still samples from stale weights: the update moved the trainer's log-probabilities "
                    f"by {moved:.2g}, and not the server's. Check that the address leads to one server, and that no "
                    "other run uses it."
                )
        most = _MOST_GAP_OF_QUANTIZING if self.has_other_base else _MOST_GAP[self._learner.settings.precision]
        if sampled is None and _gap(own, served) > most:
            # Training may have made the probe's tokens unlikely, and rounding affects unlikely tokens more. So sample
            # a new probe, and judge the server by that.
            self._ids, self._before = [], None
            return self.check(client, weights)
        self._check_gap(client.url, _gap(own, served))
        self._before = own, served
        if sampled is not None and self._temperature != 1:
            tempering = _gap(self._own_log_probs(self._temperature), own)
            if tempering > _LEAST_MOVE and _gap(sampled, served) < tempering / 4:
                raise InputError(
                    f"{client.url} returns log-probabilities that ignore objective.temperature, which would bias the "
                    "gradient. Start it with --logprobs-mode processed_logprobs."
                )

    def _sample_probe(self, client: VllmClient, weights: ServedWeights) -> NDArray[np.float64]:
        options = {"temperature": self._temperature, "max_tokens": PROBE_TOKENS, "seed": 0}
        ids, log_probs, _ = client.wait_for(lambda: client.sample(weights, self._prompt, **options))
        if max(ids) >= self._learner.policy.core.config.get_text_config().vocab_size:
            raise InputError(f"{client.url} has a model with another vocabulary. Serve the recipe's `model`.")
        self._ids = self._prompt + ids
        return np.array(log_probs)

    def _own_log_probs(self, temperature: float) -> NDArray[np.float64]:
        sample = Sample(np.array(self._ids, dtype=np.int32), np.arange(len(self._ids)) >= len(self._prompt))
        (pack,) = make_packs([sample], len(sample), share_prefixes=False)
        log_probs = self._learner.policy.eval().measure(pack, lambda head: head.log_probs(temperature))
        return log_probs.cpu().double().numpy()

    def _check_gap(self, url: str, gap: float) -> None:
        settings = self._learner.settings
        if gap <= _MOST_GAP[settings.precision]:
            return
        is_quantized = settings.tuning_method.is_quantized
        if not (is_quantized or settings.int8 == "all") or not gap <= _MOST_GAP_OF_QUANTIZING:
            raise InputError(
                f"{url} does not have the weights that are being trained: its log-probabilities differ from the "
                f"trainer's by {gap:.2g}, and {settings.precision} explains {_MOST_GAP[settings.precision]}. Check "
                "that it serves the recipe's `model`, unquantized, in that precision, or use objective.sampler=local."
            )
        if not self.has_other_base:
            self.has_other_base = True
            warn(
                f"The server does not have the trainer's {4 if is_quantized else 8}-bit base, so their "
                f"log-probabilities differ by {gap:.2g}. The importance ratio corrects the loss for that. "
                "Validation and eval.tasks score the server's model."
            )


def _gap(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    return float(np.abs(first - second).mean())
