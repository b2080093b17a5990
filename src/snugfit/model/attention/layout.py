"""The indices that describe a pack's prefix tree. They are copied to the device once, and all layers share them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from torch import Tensor, nn
from torch.nn import functional

from snugfit.model.devices import Device
from snugfit.model.kept_prefix import KeptPrefix
from snugfit.model.packing import Pack

# Each implementation has a module. `batches` is for a CPU with bf16 instructions, `strips` for any other CPU, `varlen`
# for Ampere and later cards, and `blocks` for any device.
Attention = Literal["batches", "strips", "varlen", "blocks"]


@dataclass(frozen=True)
class Reuse:
    """Says which work a pass avoids repeating, at some cost in memory."""

    keeps_attention: bool = False  # Whether attention's output is kept until the backward pass. See kept_results.py.
    prefix: KeptPrefix | None = None  # A prefix that this pass shares with others.
    skipped: int = 0  # How many tokens at the start of the pack are not computed, because `prefix` supplies them.


NO_REUSE = Reuse()


@dataclass(frozen=True, eq=False)
class Part:
    """The part of a pack that one call of an attention kernel handles: the queries `start` to `end`, and their keys."""

    start: int
    end: int
    keys: Tensor  # indices in the row

    def sizes(self) -> tuple[int, ...]:
        """Return the sizes, such as the number of keys, that decide how much memory this attention kernel call needs.

        The planner uses them to find a pack's largest calls. It assumes that a call's work is proportional to the first
        size.
        """
        return (self.keys.shape[0],)


KeptCalls = dict[Part | None, list[Any]]


class CachedLayout(Protocol):
    """The interface through which the layers use the KV cache in sampling. It takes the place of training's `Layout`.

    Each method adds the row's tokens to the cache of the `layer`, and returns the result for those tokens.
    """

    sources: Tensor

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor: ...

    def convolve(self, layer: nn.Module, x: Tensor, taps: Tensor) -> Tensor: ...

    def recur(self, layer: nn.Module, inputs: list[Tensor]) -> Tensor: ...


class Layout:
    """A pack together with its index tensors on the device, and a cache of what the layers compute from them."""

    def __init__(self, pack: Pack, device: Device, attention: Attention, reuse: Reuse = NO_REUSE) -> None:
        # Attention treats the skipped tokens as if an earlier branch had put them in the row.
        first, *others = pack.branches
        self.pack = replace(pack, branches=(replace(first, shared=reuse.skipped), *others))
        self.device, self.attention, self.reuse = device, attention, reuse
        self.positions, self.subtree_ends = self.tensor(pack.positions), self.tensor(pack.subtree_ends)
        self.sources = self.tensor(pack.sources - reuse.skipped)  # indices among the tokens that are computed
        # For each attention layer, the results that are kept of each of its kernel calls.
        self.kept: dict[nn.Module, KeptCalls] = {}
        self.longest = int(pack.positions.max()) + 1
        self._computed: dict[Hashable, Any] = {}
        self.sdpa = functional.scaled_dot_product_attention  # the planner replaces it, to imitate a card's kernel

    def tensor(self, array: Any) -> Tensor:
        return self.device.tensor(array)

    def once(self, compute: Callable[..., Any], *options: Hashable) -> Any:
        """Return `compute(self, *options)`, cached so that all layers share one result. A generator becomes a list."""
        if (compute, options) not in self._computed:
            result = compute(self, *options)
            self._computed[compute, options] = list(result) if isinstance(result, Iterator) else result
        return self._computed[compute, options]

    def in_turn(self, parts: list[Any]) -> Iterable[Any]:
        """Return those of `parts`, the attention kernel calls for a pack, that are to be run.

        A real run makes all the calls. The planner replaces this method, in order to trace only the largest.
        """
        return parts

    def in_sequence(self, levels: list[slice]) -> Iterable[slice]:
        """Return those of `levels`, the groups of chunks that a recurrent layer computes in turn, that are to be run.

        A real run computes them all. The planner replaces this method, in order to trace only one of each size.
        """
        return levels
