"""What the operations of model/triton_matmul.py compute, in plain torch. The simulated card runs these instead."""

import itertools


def groups_of(ends):
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))


def add_matmul(total, left, right, row_scales, column_scales, ends, adds):
    for index, group in enumerate([slice(None)] if ends is None else groups_of(ends)):
        own = ... if ends is None else index
        product = left[group].double() @ right[own].double()
        product *= 1 if row_scales is None else row_scales[group]
        product *= 1 if column_scales is None else column_scales[own]
        total[group] = product + total[group] if adds else product
