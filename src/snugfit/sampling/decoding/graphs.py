"""Replaying a decode step as a CUDA graph, which launches all its kernels in one call."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snugfit.model.devices import Device

# The streams that no graph uses any more. They are used again, since torch may keep a cuBLAS workspace for each.
_idle_streams: defaultdict[torch.device, list[Any]] = defaultdict(list)


class Graphs:
    """Records functions as CUDA graphs, so that they can be replayed quickly.

    Their tensors must have fixed shapes and addresses. The graphs share their memory, so only one of them may run at a
    time.
    """

    def __init__(self, device: Device) -> None:
        self._backend, self._place = device.backend, device.place
        idle = _idle_streams[self._place]
        # The stream is not shared: freeing a graph frees its stream's cuBLAS workspace, which other graphs may use.
        self._stream = idle.pop() if idle else self._backend.Stream(self._place)
        self._pool = self._backend.graph_pool_handle()
        weakref.finalize(self, idle.append, self._stream)  # Each graph keeps this object alive.

    def replaying(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a version of `run` that is recorded as a CUDA graph in its first call, and replayed after that.

        `run` must return the same buffer each time.
        """
        captured: list[Any] = []

        def replay() -> Tensor:
            if captured:
                captured[0].replay()
            else:
                captured.extend(self._capture(run))
            return captured[1]

        return replay

    def _capture(self, run: Callable[[], Tensor]) -> tuple[Any, Tensor]:
        graph, main = self._backend.CUDAGraph(), self._backend.current_stream(self._place)
        self._stream.wait_stream(main)
        try:
            with self._backend.stream(self._stream):
                result = run()  # A library sets itself up in its first call on a stream, which cannot be captured.
                # A graph's pool cannot reuse the memory that torch has cached, nor free it during the capture.
                self._backend.empty_cache()
                # Other threads run checks meanwhile, and must not be able to spoil the capture.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    run()
                finally:
                    graph.capture_end()
        finally:
            main.wait_stream(self._stream)
        return graph, result
