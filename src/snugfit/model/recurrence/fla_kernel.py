"""The gated delta rule over a prefix tree, with the Triton kernel of flash-linear-attention (FLA).

That kernel takes several sequences, each with an initial state, and gives the state only at the end of each. A branch
needs the state at the token where it leaves its prefix, so the tree is cut into sequences at every fork. The sequences
at one depth of the tree form a level, which is one call of the kernel.
"""

import re
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from snugfit.model.attention.layout import Layout
from snugfit.model.devices import Device
from snugfit.model.packing import Branch
from snugfit.model.recurrence.runs_of_tokens import levels_of

_HOPPER, _FIRST_SOUND_TRITON = (9, 0), (3, 7, 1)
_CHUNK_TOKENS = 64


def fla_is_sound_on(device: Device) -> bool:
    """Return whether the installed Triton compiles FLA's kernels correctly for `device`.

    With an older Triton, FLA refuses its backward pass on Hopper, since the result would be wrong. On Blackwell it
    warns of illegal memory accesses, from which a process cannot recover.
    """
    if device.capability < _HOPPER:
        return True
    import triton

    return tuple(map(int, re.findall(r"\d+", triton.__version__)[:3])) >= _FIRST_SOUND_TRITON


@dataclass(frozen=True)
class _Level:
    tokens: Tensor
    bounds: Tensor  # Where each sequence starts among the tokens, and where the last one ends.
    # Without these two, FLA would wait for the card in every layer, to read the bounds back and to send the chunks.
    host_bounds: Tensor
    chunks: Tensor  # For each chunk of tokens, the number of its sequence and its own number within that.
    parents: Tensor | None  # For each sequence, the one in the level before it whose last state it starts from.


def _cut_at_forks(layout: Layout) -> tuple[list[_Level], Tensor]:
    """Cut the pack's prefix tree into sequences at its forks, and group them by depth. Each group is a level.

    Returns the levels, and the indices that put their concatenated outputs back into the pack's order.
    """
    is_fork = np.zeros(len(layout.pack), dtype=np.bool_)
    is_fork[[branch.path[branch.shared - 1] for branch in layout.pack.branches if branch.shared]] = True

    def cuts(branch: Branch) -> list[int]:
        return (np.flatnonzero(is_fork[branch.path[branch.shared : -1]]) + branch.shared + 1).tolist()

    levels: list[_Level] = []
    order = []
    by_last_token: dict[int, int] = {}
    for runs in levels_of(layout.pack, cuts):
        order.append(np.concatenate([np.arange(run.start, run.end) for run in runs]))
        bounds = np.cumsum([0, *(run.end - run.start for run in runs)])
        parents = layout.tensor(np.array([by_last_token[run.before] for run in runs])) if levels else None
        counts = -(-np.diff(bounds) // _CHUNK_TOKENS)
        chunks = layout.tensor(np.argwhere(np.arange(counts.max()) < counts[:, None]).copy())
        levels.append(_Level(layout.tensor(order[-1]), layout.tensor(bounds), torch.tensor(bounds), chunks, parents))
        by_last_token = {run.end - 1: index for index, run in enumerate(runs)}
    return levels, layout.tensor(np.concatenate(order).argsort())


def fla_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, layout: Layout
) -> Tensor:
    """Compute a Gated DeltaNet layer's recurrence for a pack, with the kernel of the flash-linear-attention library.

    The arguments and the result have the same shapes as in `chunked_delta_rule`.
    """
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    levels, slots = layout.once(_cut_at_forks)
    outputs, states = [], None
    for level in levels:
        q, k, v, g, beta = (x.index_select(0, level.tokens)[None] for x in (query, key, value, log_decay, strength))
        output, states = chunk_gated_delta_rule(
            q,
            k,
            v,
            g=g,
            beta=beta,
            initial_state=None if states is None else states.index_select(0, level.parents),
            output_final_state=level is not levels[-1],
            cu_seqlens=level.bounds,
            cu_seqlens_cpu=level.host_bounds,
            chunk_indices=level.chunks,
            chunk_size=_CHUNK_TOKENS,
            use_qk_l2norm_in_kernel=True,
        )
        outputs.append(output[0])
    return torch.cat(outputs).index_select(0, slots)
