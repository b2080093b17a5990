"""The peak of real tensors in a step, which PyTorch's profiler counts at the allocator.

As a script it is one process of a sharded run: each argument is a job, and it prints a line for each.
"""

import gc
import itertools
import json
import sys

import torch
from torch.profiler import profile

import snugfit
from snugfit.model.devices import find_device
from snugfit.model.int8.layers import Int8State
from snugfit.model.weight_copies import WeightCopy
from snugfit.planning.workload import Rows
from snugfit.step.building import load_learner
from snugfit.step.ranks import Ranks, join


def real_peak(recipe, settings, samples=None, ranks=None):
    learner = load_learner(recipe, settings, ranks or Ranks(find_device(on_cpu=True)))
    rows = Rows.alike(recipe.train.batch_size, recipe.data.max_length)
    made = (
        learner.objective.largest_samples(rows[index], recipe.objective) for index in range(recipe.train.batch_size)
    )
    samples = samples or [sample for some in made for sample in some]
    gc.collect()  # what an earlier test left would count as freed
    # The profiler misses a buffer's release if one of gloo's threads happens to do it, which can only add to a peak.
    passing = min(_passing_bytes(learner, samples) for _ in range(6 if ranks else 1))
    return _resident_bytes(learner) + passing


def _passing_bytes(learner, samples):
    with profile(profile_memory=True) as profiler:
        learner.compute_gradients(samples)
        learner.update(1e-4)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def _resident_bytes(learner):
    tensors = [*learner.policy.parameters(), *(weight.grad for weight in learner.weights.values())]
    tensors += [
        value for state in learner.optimizer.state.values() for value in state.values() if torch.is_tensor(value)
    ]
    copies = [value for value in vars(learner.objective).values() if isinstance(value, WeightCopy)]
    tensors += [
        tensor for copy in copies for tensor in (*copy._values.values(), *getattr(copy, "tensors", {}).values())
    ]
    tensors += [weight.packed for weight in tensors if hasattr(weight, "packed")]
    for state in filter(None, [getattr(weight, "quant_state", None) for weight in tensors]):
        if isinstance(state, Int8State):
            tensors.append(state.scales)
            continue
        tensors += [state.absmax, state.code, *([state.state2.absmax, state.state2.code] if state.nested else [])]
    tensors = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]
    tensors = [tensor for tensor in tensors if tensor.untyped_storage().nbytes()]  # FSDP has freed the others.
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors if not hasattr(tensor, "packed")}.values())


if __name__ == "__main__":
    with join(on_cpu=True) as ranks:
        for words in sys.argv[1:]:
            recipe = snugfit.load_recipe(overrides=words.split())
            plan = snugfit.plan(recipe, rows=recipe.train.batch_size)
            measured = real_peak(recipe, plan.run_settings(), ranks=ranks)
            print(json.dumps({"planned": plan.peak_bytes, "measured": measured}), flush=True)
