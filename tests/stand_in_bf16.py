"""Makes any CPU act like one with bf16 instructions: its matmuls are fast, and allocate buffers of their own."""

import warnings
from contextlib import contextmanager

import pytest
import torch

from snugfit.model.library_internals import onednn_multiplies
from snugfit.planning import onednn_memory, timing


def _multiply(result, left, right, beta=0, alpha=1):
    """Like oneDNN, this holds copies of the matrices while it runs, and adds in fp32."""
    if left.dtype != torch.bfloat16:
        return torch.addmm(result, left, right, beta=beta, alpha=alpha, out=result)
    with torch.autocast("cpu", enabled=False):
        total = result.float()
        return result.copy_(torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=total))


def _mm(left, right):
    return _multiply(left.new_empty(len(left), right.shape[1]), left, right)


def _addmm(bias, left, right, **factors):
    return _multiply(left.new_empty(len(left), right.shape[1]).copy_(bias), left, right, **{"beta": 1} | factors)


def _addmm_(result, left, right, **factors):
    return _multiply(result, left, right, **{"beta": 1} | factors)


def _baddbmm_(results, lefts, rights, **factors):
    for result, left, right in zip(results, lefts, rights, strict=True):
        torch.addmm(result, left, right, **factors, out=result)
    return results


def _baddbmm(bias, lefts, rights, **factors):
    return _baddbmm_(lefts.new_empty(*lefts.shape[:2], rights.shape[2]).copy_(bias), lefts, rights, **factors)


def _bmm(lefts, rights):
    return _baddbmm(0, lefts, rights, beta=0)


def _kernels():
    kernels = {"mm": _mm, "addmm": _addmm, "addmm_": _addmm_}
    if onednn_multiplies(torch.bfloat16):
        return kernels
    # Here torch would multiply a batch through addmm_, and so take buffers that a CPU with bf16 instructions does not.
    return kernels | {"bmm": _bmm, "baddbmm": _baddbmm, "baddbmm_": _baddbmm_}


def _forget_measurements():
    for measured in (onednn_memory._measured, timing.best_rates, timing.rates_in_16_bits):
        measured.cache_clear()


@contextmanager
def cpu_with_bf16():
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that its kernels are overridden.
        for name, kernel in _kernels().items():
            library.impl(name, kernel, "CPU")
    _forget_measurements()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(onednn_memory, "onednn_multiplies", lambda dtype: dtype == torch.bfloat16)
            yield
    finally:
        library._destroy()
        _forget_measurements()
