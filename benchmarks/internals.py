"""What the benchmarks of training and scoring need from snugfit's private modules."""

import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoConfig

import snugfit
from snugfit.checking.whole_runs import byte_tokenizer
from snugfit.cli.main import main as run_command
from snugfit.data.editor_rows import EditorRows
from snugfit.data.preparing import Prepared
from snugfit.data.row_kinds import ROW_KINDS
from snugfit.data.sample import Sample
from snugfit.evaluating.data_recipes import ScoredData
from snugfit.evaluating.forward_scoring import load_scorer, score_data
from snugfit.evaluating.row_scores import RowScores, compare_rows
from snugfit.model.devices import find_device
from snugfit.model.int8 import matrices as int8
from snugfit.model.kernel_choice import Kernels
from snugfit.model.low_rank import LowRank
from snugfit.model.packing import make_packs
from snugfit.objectives.hints import from_answer as hint_from_answer
from snugfit.objectives.hints import from_feedback as hint_from_feedback
from snugfit.planning.cards import find_card
from snugfit.planning.fitting import Fitter
from snugfit.planning.hardware import present_target
from snugfit.planning.known_shapes import SHAPES
from snugfit.planning.meta_model import MetaModel
from snugfit.planning.tracing import Stage, Tracer
from snugfit.planning.workload import Rows, Workload
from snugfit.runs import find_loadable
from snugfit.sampling.local import LocalSampler
from snugfit.sampling.sampler import SamplingSettings
from snugfit.sampling.vllm_client import ServedWeights, VllmClient, VllmSampler
from snugfit.step.batches import Batches
from snugfit.step.building import load_learner
from snugfit.step.learner import Learner
from snugfit.step.ranks import Ranks
from snugfit.step.settings import Settings
from snugfit.training.memory_cap import MemoryCap
from snugfit.training.preflight import inspect

__all__ = [
    "ROW_KINDS",
    "SHAPES",
    "Batches",
    "EditorRows",
    "Learner",
    "Prepared",
    "RowScores",
    "Sample",
    "SamplingSettings",
    "ScoredData",
    "byte_tokenizer",
    "compare_rows",
    "computed_positions",
    "cpu_learner",
    "find_device",
    "find_loadable",
    "hint_from_answer",
    "hint_from_feedback",
    "import_commands",
    "int8_layer",
    "leanest_learner",
    "load_scorer",
    "run_command",
    "samplers_of",
    "score_data",
    "traced_pass",
    "without_onednn",
]


def computed_positions(samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the tokens that a step computes, and of those that predict a supervised token.

    A prefix that several rows share is computed once, so its positions appear once.
    """
    (pack,) = make_packs(samples, sys.maxsize, share_prefixes=True)
    return pack.positions, pack.positions[np.unique(pack.sources)]


def int8_layer(inputs: torch.Tensor, weight: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Return a function that multiplies `inputs` by `weight` and by a random adapter, as a run in int8 does."""
    kernels = Kernels(find_device(), inputs.dtype, int8="all")
    matrix = int8.rounded_weight(weight, kernels)
    adapter = LowRank(inputs[:, :16].contiguous(), weight[:, :16].contiguous().T)
    return lambda: int8.output_of(int8.rounded_inputs(inputs, kernels), matrix, kernels, adapter=adapter)


def import_commands() -> None:
    """Import the modules that the commands and the public functions otherwise import on first use."""
    for name in snugfit.__all__:
        getattr(snugfit, name)
    lazy = (
        "checking.suite",
        "evaluating.collecting",
        "evaluating.repository_tasks",
        "recipe.starter",
        "reporting.page",
    )
    for name in lazy:
        importlib.import_module(f"snugfit.{name}")


def cpu_learner(recipe: snugfit.Recipe, *, compiled: bool) -> Learner:
    """Build the model and optimizer as `snugfit train` does on a CPU that has memory to spare."""
    device = find_device(on_cpu=True)
    MemoryCap(device, sys.maxsize).reuse_freed_memory(below=sys.maxsize)
    return load_learner(recipe, replace(snugfit.plan(recipe).run_settings(), compile=compiled), Ranks(device))


def leanest_learner(recipe: snugfit.Recipe, *, on_cpu: bool) -> Learner:
    """Build the model and optimizer with the settings that need the least memory."""
    recipe, config, data = inspect(recipe)
    device, workload = find_device(on_cpu), Workload(recipe, Rows.of(data.train))
    fitter = Fitter(
        recipe, Tracer(MetaModel(config, recipe), device), workload, present_target(recipe.hardware, device)
    )
    return load_learner(recipe, fitter.leanest(), Ranks(device))


def samplers_of(recipe: snugfit.Recipe, batch_size: int, vllm_url: str | None) -> dict:
    """Return each way to sample from the recipe's model with a new adapter, by name."""
    device, renderer = find_device(), inspect(recipe)[2].renderer
    model = load_learner(recipe, Settings("lora", device.fastest_precision, 1, 0), Ranks(device)).policy.model
    samplers: dict = {
        name: LocalSampler(model, renderer, batch_size=batch_size, plain_kernels=plain)
        for name, plain in (("the model's own code", ("layers",)), ("the fast decoder", ()))
    }
    if vllm_url:
        served, client = VllmSampler(renderer, None), VllmClient(vllm_url)
        served.connect(client, sys.maxsize)
        served.weights, samplers["vLLM"] = ServedWeights(client.models()[0]["id"]), served
    return samplers


def traced_pass(shape: dict, card: str, method: str, tokens: int, *, compiled: bool) -> list[Stage]:
    """Return the planner's trace of one pass over a row whose tokens are all supervised, with no checkpointing."""
    recipe = snugfit.Recipe(model="any", output="any").replace({"tuning.method": method, "train.batch_size": 1})
    device, workload = find_card(card).device, Workload(recipe, Rows.alike(1, tokens))
    settings = Settings(method, device.fastest_precision, tokens, 0, compile=compiled)
    tracer = Tracer(MetaModel(AutoConfig.for_model(**shape), recipe), device)
    return tracer.timeline(settings, workload.worst_packs(settings)[0])


def without_onednn() -> AbstractContextManager:
    """Return a context in which snugfit leaves every matmul to torch's default library."""
    return patch.object(Kernels, "_prefers_onednn", lambda *_: False)
