"""Saving memory by streaming frozen weights: what that frees, and what it costs in host memory, disk and time."""

from dataclasses import dataclass, replace
from functools import cache

from snugfit.model.offloading.weight_stream import SLOTS, streamed_layers
from snugfit.model.precision import Precision
from snugfit.planning.hardware import Target
from snugfit.planning.meta_model import MetaModel
from snugfit.planning.savings.saving import Limits, Saving
from snugfit.recipe.methods import Method
from snugfit.step.settings import Settings

# The assumed rates of copies between host memory and a card, and of reading a solid-state disk.
HOST_BYTES_PER_SECOND, _DISK_BYTES_PER_SECOND = 6e9, 1e9


class Streaming(Saving):
    """The frozen weights of some layers wait in host memory or on disk, and are copied to the device for each use."""

    key = "stream_layers"

    def choices(self, settings: Settings, limits: Limits) -> list[Settings]:
        if limits.fit.stream_layers != "auto":
            return [replace(settings, stream_layers=limits.layers_meant_by(limits.fit.stream_layers))]
        if not settings.can_stream:
            return [settings]
        return [replace(settings, stream_layers=count) for count in range(limits.layers + 1)]

    def leaner(self, settings: Settings, limits: Limits) -> Settings | None:
        # Streaming writes the model to disk, so a recipe that forbids it is not overruled.
        is_forbidden = limits.fit.stream_layers in ("none", 0)
        if is_forbidden or not settings.can_stream or settings.stream_layers >= limits.layers:
            return None
        more = min(limits.layers, settings.stream_layers + SLOTS + max(1, limits.layers // 4))
        # A run that was not planned to stream has no room set aside in host memory.
        on_disk = settings.stream_from_disk or not settings.stream_layers
        return replace(settings, stream_layers=more, stream_from_disk=on_disk)

    def describe(self, settings: Settings, layers: int) -> str | None:
        if not settings.stream_layers:
            return None
        return f"{settings.stream_layers} streamed{' from disk' if settings.stream_from_disk else ''}"


@dataclass(frozen=True)
class Streamed:
    """The bytes of weights that one process keeps off the device, for each streamed layer and the embeddings."""

    layers: tuple[int, ...] = ()
    embeddings: int = 0

    @property
    def total(self) -> int:
        return sum(self.layers) + self.embeddings

    @property
    def slots(self) -> int:
        """The bytes of the buffers on the device that the streamed layers are copied into, one after another."""
        return min(SLOTS, len(self.layers)) * max(self.layers, default=0)

    @property
    def copied(self) -> int:
        """The bytes of streamed weights that are copied to the device in one forward or one backward pass."""
        return sum(self.layers) if len(self.layers) > SLOTS else 0


class StreamingModel:
    """Predicts the sizes of a model's streamed weights, and the time that copying them takes."""

    def __init__(self, model: MetaModel, target: Target) -> None:
        self._model, self._target = model, target
        self._sizes = cache(self._sizes_by_layer)

    def of(self, settings: Settings) -> Streamed:
        if not settings.stream_layers:
            return Streamed()
        sizes = self._sizes(settings.tuning_method, Precision.named(settings.precision, settings.method))
        layers = streamed_layers(settings.stream_layers, self._model.layer_count)
        return Streamed(tuple(sizes[layer] for layer in layers), sizes[None])

    def copy_seconds(self, settings: Settings) -> float:
        """Return the predicted seconds that it takes to copy all the streamed layers to the device once."""
        streamed, target = self.of(settings), self._target
        # Where the device's memory is the host's, the system's file cache can use what the run is not allowed to.
        spare = 0 if target.device.has_own_memory else (target.host_available or 0) // target.count - target.available
        reads_disk = settings.stream_from_disk and streamed.total > spare
        return streamed.copied / (_DISK_BYTES_PER_SECOND / settings.count if reads_disk else HOST_BYTES_PER_SECOND)

    def _sizes_by_layer(self, method: Method, precision: Precision) -> dict[int | None, int]:
        """Map each layer's index to the bytes of its weights that can be streamed.

        The key None is for the embeddings.
        """
        sizes = dict.fromkeys([None, *range(self._model.layer_count)], 0)
        for weight in self._model.weights:
            if weight.streamable:
                sizes[weight.layer] += self._model.stored_bytes(weight, method, precision.weights)
        return sizes
