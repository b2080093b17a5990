"""Round merged weights to 16 bits in a way that keeps a small update.

A base model's weights are 16-bit numbers already, and tuning often moves them by less than half the distance to the
next such number. Rounding to the nearest would put them back. Here each weight is rounded up or down at random, with
the odds that make the result right on average, so the millions of weights in a layer together keep the whole update.
"""

import math
import zlib
from dataclasses import replace

import numpy as np
import torch

from snugfit.model.weights.lazy_tensors import LazyTensor

FLOAT_TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def rounded_to(dtype: torch.dtype, name: str, tensor: LazyTensor) -> LazyTensor:
    """Return the tensor called `name`, to be stored as `dtype`. Values that `dtype` can hold stay as they are.

    The random numbers depend only on the name and the rows, so exporting a model again gives the same bytes.
    """
    if not tensor.dtype.is_floating_point:
        return tensor

    def rows(wanted: slice) -> torch.Tensor:
        block = tensor.rows(wanted)
        if torch.finfo(block.dtype).eps >= torch.finfo(dtype).eps or dtype.itemsize != 2:
            return block
        return _rounded_randomly(block, dtype, np.random.default_rng([zlib.crc32(name.encode()), wanted.start or 0]))

    return replace(tensor, dtype=dtype, rows=rows)


def _rounded_randomly(block: torch.Tensor, dtype: torch.dtype, generator: np.random.Generator) -> torch.Tensor:
    """Add a random number to the bits of each fp32 value that `dtype` has no room for, and then clear those bits."""
    dropped_bits = round(math.log2(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps))
    noise = torch.from_numpy(generator.integers(2**dropped_bits, size=block.shape, dtype=np.int32))
    bits = noise.add_(block.float().contiguous().view(torch.int32))
    return bits.bitwise_and_(-(2**dropped_bits)).view(torch.float32)
