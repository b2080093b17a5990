"""The ways to save memory in a sharded run, and the bytes of weights that its devices fetch from each other."""

from collections import Counter
from dataclasses import dataclass, replace

from snugfit.model.precision import DTYPES
from snugfit.planning.meta_model import MetaModel
from snugfit.planning.savings.saving import Limits, Saving, SwitchingOff
from snugfit.recipe.methods import Method
from snugfit.step.settings import Settings


class FetchingToSample(SwitchingOff):
    """Each process fetches every layer again for each sampled token, instead of gathering the whole model once."""

    key = "gather_to_sample"
    when_on = "gathered to sample"

    def choices(self, settings: Settings, limits: Limits) -> list[Settings]:
        wanted = [True, False] if limits.fit.gather_to_sample == "auto" else [limits.fit.gather_to_sample]
        return [replace(settings, gather_to_sample=gathers) for gathers in wanted]


class SmallerSamplingBatches(Saving):
    key = "sampling_batch"

    def leaner(self, settings: Settings, limits: Limits) -> Settings | None:
        half = (settings.sampling_batch or 1) // 2
        return replace(settings, sampling_batch=half) if half else None

    def describe(self, settings: Settings, layers: int) -> str | None:
        return f"{settings.sampling_batch} responses sampled at once" if settings.sampling_batch else None


class OffloadingShards(Saving):
    """The shards of the weights, the gradients and the optimizer's state wait in host memory."""

    key = "offload_optimizer"

    def leaner(self, settings: Settings, limits: Limits) -> Settings | None:
        is_possible = settings.sharded and limits.has_host and not settings.offload_optimizer
        return replace(settings, offload_optimizer=True) if is_possible else None

    def describe(self, settings: Settings, layers: int) -> str | None:
        return "optimizer offloaded" if settings.offload_optimizer else None


@dataclass(frozen=True)
class Gathered:
    """The sizes in bytes of parts of a sharded model, once FSDP has gathered them in full on a device.

    Weights in 4 or 8 bits count as they are stored, and the others in the run's precision.
    """

    outer: int  # the embeddings, the head and the last norm
    layer: int  # the largest layer
    total: int


class ShardingModel:
    """Predicts how many bytes of weights the devices of a sharded run fetch from each other."""

    def __init__(self, model: MetaModel) -> None:
        self._model = model
        self._known: dict[tuple[Method, str], Gathered] = {}

    def gathered(self, settings: Settings) -> Gathered:
        key = settings.tuning_method, settings.precision
        if key not in self._known:
            dtype, method, sizes = DTYPES[settings.precision], settings.tuning_method, Counter[int | None]()
            for weight in self._model.weights:
                # FSDP sends everything in the run's precision, even an adapter, apart from what is quantized.
                stored = self._model.stored_bytes(weight, method, dtype)
                sizes[weight.layer] += stored if weight.quantizable else weight.size * dtype.itemsize
            total, outer = sizes.total(), sizes.pop(None, 0)
            self._known[key] = Gathered(outer, max(sizes.values(), default=0), total)
        return self._known[key]

    def bytes_while_sampling(self, settings: Settings) -> int:
        """Return the bytes of gathered weights that a sharded run's device holds while it samples.

        They come on top of its own shards.
        """
        if not settings.sharded:
            return 0
        gathered = self.gathered(settings)
        # Each layer arrives in a buffer, and is copied out of it.
        return gathered.layer + (gathered.total if settings.gather_to_sample else gathered.outer + gathered.layer)

    def traffic_of_sampling(self, settings: Settings, forward_passes: int) -> float:
        """Return the bytes of weights that a sharded run's device fetches from the others while it samples.

        The sampling takes `forward_passes` passes through the model.
        """
        if not settings.sharded:
            return 0
        gathered, fetches = self.gathered(settings), 1 if settings.gather_to_sample else forward_passes
        return (gathered.outer + fetches * (gathered.total - gathered.outer)) * (1 - 1 / settings.count)
