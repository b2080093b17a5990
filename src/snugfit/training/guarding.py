"""Ending a forward and backward pass early when a signal arrives, and retrying a pass that runs out of memory."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TypeVar

from snugfit.console import warn
from snugfit.errors import DoesNotFitError, SnugfitError
from snugfit.model.devices import is_out_of_memory
from snugfit.model.offloading.weight_stream import SLOTS
from snugfit.step.learner import Learner
from snugfit.step.settings import Settings, leanest_span
from snugfit.training.journal import Journal
from snugfit.training.memory_cap import MemoryCap
from snugfit.training.sharded_work import ending_error
from snugfit.training.stopping import Stopping

T = TypeVar("T")


class InterruptedStepError(SnugfitError):
    """Raised when a run has to stop in the middle of a step or a validation.

    The model then still has the weights of the last completed step.
    """


@dataclass
class PassGuard:
    """Checks before each layer of the model whether a signal has arrived or the memory cap is exceeded.

    The checks are active only inside the `watching` context.
    """

    learner: Learner
    journal: Journal
    cap: MemoryCap
    stopping: Stopping
    longest_sample: int
    may_stream: bool  # whether a pass that runs out of memory may be tried again with more layers streamed

    def __post_init__(self) -> None:
        self._is_watching = self._is_interruptible = False
        # The fast decoder calls none of the layers, but it calls the embeddings for each token.
        for layer in (self.learner.policy.core.get_input_embeddings(), *self.learner.policy.layers):
            layer.register_forward_pre_hook(self._before_layer)

    @contextmanager
    def watching(self, interruptible: bool) -> Iterator[None]:
        # If one of several processes left a step early, the others would wait for it for ever.
        self._is_watching, self._is_interruptible = True, interruptible and self.learner.ranks.count == 1
        try:
            yield
        finally:
            self._is_watching = False

    def within_memory(self, work: Callable[[], T], step: int, interruptible: bool = False) -> T:
        """Call `work` and return its result. If it runs out of memory, call it again with settings that need less."""
        while True:
            try:
                with self.watching(interruptible):
                    return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            gc.collect()  # Only outside `except` does the exception no longer hold the failed pass's tensors.
            self.cap.stop_reusing_freed_memory()
            self._use_leaner_settings(step)

    def interrupt_if_asked(self) -> None:
        if self._is_interruptible and self.stopping.signal_name:
            raise InterruptedStepError(self.stopping.reason(is_signal=True))

    def _before_layer(self, *_: object) -> None:
        if self._is_watching:
            self.interrupt_if_asked()
            self.cap.check()

    def _use_leaner_settings(self, step: int) -> None:
        current, policy = self.learner.settings, self.learner.policy
        settings = leaner(
            current, self.longest_sample, len(policy.layers), policy.device.has_own_memory, self.may_stream
        )
        if current.sharded and not (settings and policy.lockstep.can_retry):
            raise ending_error(f"Step {step}", self.learner, settings)
        if settings is None:
            raise DoesNotFitError(
                f"Step {step} ran out of memory, and no `fit` settings need less. Free some memory, or set "
                "hardware.reserved to what other programs hold, and run the same command again."
            )
        changed = [f"fit.{key}={value}" for key, value in asdict(settings).items() if value != getattr(current, key)]
        warn(f"Out of memory. The same rows are tried again with {changed[0].lower()}.")
        self.learner.change_settings(settings)
        self.cap.release()
        self.journal.update(fit=asdict(settings))


def leaner(
    settings: Settings, longest_row: int, layers: int, can_offload: bool, can_stream: bool = False
) -> Settings | None:
    """Return settings that need less memory than `settings`, or None if there are none.

    Each call makes one change. The changes that slow training down least are made first.
    """
    settings = replace(settings, planned_tokens=None)  # Otherwise a smaller pass would recompute fewer layers.
    if settings.micro_batch_tokens > longest_row:
        return replace(settings, micro_batch_tokens=max(longest_row, settings.micro_batch_tokens // 2))
    if settings.keep_attention:
        return replace(settings, keep_attention=False)
    if settings.recompute_layers < layers:
        return replace(settings, recompute_layers=min(layers, settings.recompute_layers + max(1, layers // 3)))
    if can_offload and not settings.offload:
        return replace(settings, offload=True, recompute_span=1)
    if settings.keep_prefix:
        return replace(settings, keep_prefix=False)
    is_packed = settings.micro_batch_tokens > 1
    if is_packed and not (settings.offload or settings.sharded) and settings.recompute_span < leanest_span(layers):
        return replace(settings, recompute_span=leanest_span(layers))
    if can_stream and settings.stream_layers < layers:
        more = min(layers, settings.stream_layers + SLOTS + max(1, layers // 4))
        return replace(
            settings, stream_layers=more, stream_from_disk=settings.stream_from_disk or not settings.stream_layers
        )
    return replace(settings, micro_batch_tokens=1) if is_packed else None
