"""The output head. It takes the tokens in chunks, so that the logits of a whole pack never exist at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from snugfit.model.kernel_choice import Kernels

# A function that returns the summed loss of one chunk. It is given the chunk's log-probabilities, and the slice of the
# pack's targets that the chunk covers.
ChunkLoss = Callable[[Tensor, slice], Tensor]
_LOGITS_IN_A_CPUS_CACHE = 2**19


def chunk_tokens(hidden_size: int) -> int:
    """Return how many tokens the head computes logits for at a time.

    That is enough for a fast matmul, and few enough that the logits are small beside the model's weights.
    """
    return max(256, hidden_size // 8)


def chunks_at_once(weight: Tensor, kernels: Kernels) -> int:
    """Return how many chunks share one matmul with the output layer's `weight`.

    If that weight is trained, each matmul also produces a gradient of its full size, and may cast it. On a GPU that
    takes longer than one chunk's matmul, so several chunks are taken together. Their logits use the memory that fp32
    copies would otherwise have taken.
    """
    if not weight.requires_grad or kernels.device.kind != "cuda" or kernels.dtype == torch.float32:
        return 1
    width = weight.shape[-1]
    tokens = 2 * width if kernels.adds_gradient_itself(weight) else 3 * width // 8
    return max(1, tokens // chunk_tokens(width))


@dataclass
class Head:
    """The output layer for one pack. It computes the supervised tokens' log-probabilities, a loss and its gradient.

    `features` holds the hidden states that predict those tokens, and `targets` holds their ids. The logits are computed
    for a chunk of tokens at a time.

    With `scale=None` there is no gradient. Otherwise each chunk's backward pass directly follows its forward pass, so
    logits are neither kept nor computed twice. The loss's gradient with respect to `features`, times `scale`, is left
    in `gradient`. If the output layer's weights are trained, their gradients are accumulated too.
    """

    logits_of: Callable[[Tensor], Tensor]
    features: Tensor  # [targets, width]
    targets: Tensor
    scale: float | None
    kernels: Kernels
    # How many chunks `sum_over_targets` computes the logits of together. If that is several, it overwrites the logits.
    chunks_at_once: int = 1
    gradient: Tensor | None = None

    def repeat(self, slots: Tensor) -> None:
        """Give each sample its own copy of the hidden states and target ids of its supervised tokens, in place.

        A pack stores a token only once if several samples share it. A loss needs the copies if it treats the same token
        differently in different samples. `slots` (`Pack.slots`) holds, for each supervised token of each sample, its
        index in the pack's targets.
        """
        self.features, self.targets = self.features.index_select(0, slots), self.targets[slots]

    def log_probs(self, temperature: float = 1.0) -> Tensor:
        """Return the model's log-probability of each of the pack's supervised tokens, without a gradient."""
        picked = self.features.new_empty(len(self.targets), dtype=torch.float32)
        pick = self.kernels.pointwise(target_log_probs)
        with torch.no_grad():
            for chunk in self._chunks():
                picked[chunk] = pick(self.logits_of(self.features[chunk]), self.targets[chunk, None], temperature)[:, 0]
        return picked

    def sum_over_targets(self, loss: ChunkLoss, temperature: float = 1.0) -> Tensor:
        """Return the sum of a loss that depends only on the log-probabilities of the supervised tokens.

        `loss` is called with one chunk's log-probabilities [tokens], and the slice of the pack's targets that the chunk
        covers.
        """
        together = 1 if self.scale is None else self.chunks_at_once
        return self._sum(partial(self._on_targets, loss, temperature), self._chunks(together))

    def sum_over_vocabulary(self, loss: ChunkLoss, temperature: float = 1.0) -> Tensor:
        """Return the sum of a loss that depends on the model's whole next-token distributions.

        `loss` is called with one chunk's log-probabilities [tokens, vocabulary], and the slice of the pack's targets
        that the chunk covers. Such a loss makes several tensors of that size, so the chunks are half as long as usual.
        """
        return self._sum(partial(self._on_vocabulary, loss, temperature), self._chunks(0.5))

    def _chunks(self, times_usual: float = 1) -> Iterator[slice]:
        size = int(chunk_tokens(self.features.shape[-1]) * times_usual)
        return (slice(start, start + size) for start in range(0, len(self.targets), size))

    def _sum(self, of_logits: ChunkLoss, chunks: Iterator[slice]) -> Tensor:
        total = self.features.new_zeros((), dtype=torch.float32)
        self.gradient = None if self.scale is None else torch.empty_like(self.features)
        for chunk in chunks:
            rows = self.features[chunk].detach().requires_grad_(self.scale is not None)
            total += of_logits(self.logits_of(rows), chunk)
            if self.gradient is not None and rows.grad is not None:
                self.gradient[chunk] = rows.grad
        return total

    def _on_targets(self, loss: ChunkLoss, temperature: float, logits: Tensor, chunk: slice) -> Tensor:
        pick, differentiate = map(self.kernels.pointwise, (target_log_probs, scaled_probabilities))
        # Unlike `detach()`, `data` can be overwritten without autograd tracking the change.
        values, targets, size = logits.data, self.targets[chunk, None], self._softmax_tokens(logits)
        parts = [slice(start, start + size) for start in range(0, len(values), size)]
        picked = torch.cat([pick(values[part], targets[part], temperature) for part in parts])
        value = loss(picked.requires_grad_(self.scale is not None).squeeze(1), chunk)
        if self.scale is None:
            return value
        (slope,) = torch.autograd.grad(value * (self.scale / temperature), picked)
        # d log p(target) / d logits = onehot(target) - p.
        slope = -slope
        if len(parts) == 1:
            values = differentiate(values, slope, temperature)
        else:
            for part in parts:
                values[part] = differentiate(values[part], slope[part], temperature)
        # On a CPU, `scatter_` would copy all the logits to fp32 and back.
        places = torch.arange(len(values), device=values.device), targets[:, 0]
        logits.backward(values.index_put_(places, (picked.detach().expm1() * slope).to(values.dtype)[:, 0]))
        return value.detach()

    def _softmax_tokens(self, logits: Tensor) -> int:
        """Return how many tokens' logits are widened to fp32 at a time. On a CPU, they should stay in its cache."""
        if self.kernels.device.is_accelerator or logits.dtype == torch.float32:
            return chunk_tokens(self.features.shape[-1])
        return max(16, _LOGITS_IN_A_CPUS_CACHE // logits.shape[1])

    def _on_vocabulary(self, loss: ChunkLoss, temperature: float, logits: Tensor, chunk: slice) -> Tensor:
        value = loss(log_softmax(logits, temperature), chunk)
        if self.scale is not None:
            (value * self.scale).backward()
        return value.detach()


# A function that returns a pack's summed loss, and leaves the gradient in the head. An objective makes one per pack.
Loss = Callable[[Head], Tensor]


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    # The logits are divided by the temperature in fp32, as they are in the sampler.
    return (logits if temperature == 1 else logits.float() / temperature).log_softmax(-1, dtype=torch.float32)


def target_log_probs(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Return the log-probability [tokens, 1] that `logits` [tokens, vocabulary] give to `targets` [tokens, 1]."""
    return log_softmax(logits, temperature).gather(1, targets)


def scaled_probabilities(logits: Tensor, factors: Tensor, temperature: float) -> Tensor:
    """Return the softmax of `logits` [tokens, vocabulary], times `factors` [tokens, 1], in the type of the logits."""
    tempered = logits if temperature == 1 else logits.float() / temperature
    return tempered.softmax(-1, dtype=torch.float32).mul_(factors).to(logits.dtype)
