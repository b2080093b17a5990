"""This module lists each peer's best settings. Where there are several, a short trial picks the fastest.

`micro_batch` is in rows, and `recompute` is gradient checkpointing. The other keys are the peer's own. Sequence packing
is left off, because it changes which rows form a step and, without a variable-length kernel, computes a dense mask.
"""

from typing import Any

Settings = dict[str, Any]

_SIZES = [{"micro_batch": size} for size in (1, 2, 4, 8)]
_RECOMPUTE = {"micro_batch": 1, "recompute": True}

FASTEST: dict[str, list[Settings]] = {
    "plain_loop": _SIZES,
    "trl": [{"micro_batch": 1}, {"micro_batch": 2, "padding_free": True}, {"micro_batch": 4, "padding_free": True}],
    "unsloth": _SIZES,  # on a CPU it turns padding_free off
    "llamafactory": _SIZES,
    "axolotl": _SIZES,
}

# Selective checkpointing keeps attention's output, which costs the most to compute again in a long row.
FASTEST_RECOMPUTING: dict[str, list[Settings]] = {name: [_RECOMPUTE] for name in FASTEST} | {
    "trl": [_RECOMPUTE | {"selective": True}],
    "unsloth": [_RECOMPUTE | {"selective": True}],
    "axolotl": [_RECOMPUTE | {"selective_checkpointing": True}],
}

LEANEST: dict[str, Settings] = dict.fromkeys(FASTEST, _RECOMPUTE) | {
    "unsloth": _RECOMPUTE | {"UNSLOTH_CPU_CE_CHUNK_ELEMENTS": 2**22},
    "axolotl": _RECOMPUTE | {"chunked_cross_entropy": True},
}
