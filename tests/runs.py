"""Small training runs, and reading what they leave."""

import gc
import json
import multiprocessing
import os
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from tiny import read_jsonl, write_jsonl

import snugfit
from snugfit.cli.main import main
from snugfit.model.families import why_plain
from snugfit.model.quantizing import preload_bitsandbytes
from snugfit.step.ranks import STORE_VARIABLE
from snugfit.training import preflight

preload_bitsandbytes()
PATIENCE = 180  # seconds, after which a process is taken to hang
_PRELOADED = [
    "snugfit.training.trainer",
    "snugfit.model.sharding",
    "snugfit.cli.main",
    "transformers.models.llama.modeling_llama",
    "runs",
    "pytest",
]


def some_rows(count=12):
    return [
        {"prompt": f"add {index} to the list", "completion": f"items.append({index})\n" * (1 + index % 4)}
        for index in range(count)
    ]


def job(model, *more, rows=None, output="run"):
    """The words of a `snugfit train` command."""
    if rows or not Path("rows.jsonl").exists():
        write_jsonl("rows.jsonl", rows or some_rows())
    usual = "data.train=rows.jsonl train.batch_size=4 train.learning_rate=1e-3 train.precision=fp32 hardware.gpu=cpu"
    return [f"model={model}", f"output={output}", *usual.split(), *more]


def train(model, *more, **options):
    return snugfit.train(snugfit.load_recipe(overrides=job(model, *more, **options)))


def record(run="run"):
    return json.loads(Path(run, "run.json").read_text())


def steps(run="run"):
    return [line for line in read_jsonl(Path(run, "metrics.jsonl")) if "loss" in line]


def validations(run="run"):
    lines = read_jsonl(Path(run, "metrics.jsonl"))
    return [(line["step"], line["validation_loss"]) for line in lines if "validation_loss" in line]


def losses(run="run"):
    return [line["loss"] for line in steps(run)]


def weights(run="run"):
    (file,) = [*Path(run).glob("adapter/*.safetensors"), *Path(run).glob("model/*.safetensors")]
    return load_file(file)


def flat(tensors):
    return torch.cat([tensor.flatten().float() for _, tensor in sorted(tensors.items())])


def checkpoints(run="run"):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(run).glob("checkpoints/step-*"))


def follow_recipe(template, recipe, config, _data, ranks, _earlier, _is_new=True):
    """Stands in for `preflight.make_plan`, whose tracing is most of a tiny run's cost. Any plan does as `template`."""
    given = recipe.fit.model_dump() | {
        "method": recipe.tuning.method,
        "precision": recipe.train.precision,
        "int8": recipe.train.int8,
        "learning_rate": recipe.train.learning_rate,
        "eval_every": recipe.train.eval_every,
        "count": ranks.count,
    }
    settings = template.settings | {key: value for key, value in given.items() if value != "auto"}
    settings["keep_prefix"] &= not (recipe.tuning.dropout or settings["sharding"] == "shard")
    if recipe.objective.samples:
        settings["sampling_batch"] = settings["sampling_batch"] or 64
    if why_plain(config, recipe.fit.plain_kernels):
        settings |= {"micro_batch_tokens": 1, "share_prefixes": False}
    return replace(template, settings=settings, steps=recipe.train.steps or template.steps), []


def start_process(words, variables, log, plan, before=None):
    """A `snugfit` command in a process of its own, forked from one that has paid for the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    arguments = words, dict(os.environ) | variables, log, plan, before
    process = context.Process(target=_command, args=arguments, daemon=True)
    process.start()
    return process


def like_torchrun(index):
    return {"RANK": str(index), "LOCAL_RANK": str(index), "WORLD_SIZE": "2"}


def run_on_two(plan, words, launcher=like_torchrun, before=(None, None)):
    """The exit codes and the outputs of two processes that were both given the command."""
    store = Path(f"store-{time.monotonic_ns()}").absolute()
    common = {STORE_VARIABLE: store.as_uri(), "GLOO_SOCKET_IFNAME": "lo"}
    pair = [
        start_process(["train", *words], common | launcher(index), f"{index}.log", plan, before[index])
        for index in range(2)
    ]
    for process in pair:
        process.join(PATIENCE)
    codes = [process.exitcode for process in pair]
    for process in pair:
        process.kill()
    outputs = [Path(f"{index}.log").read_text() for index in range(2)]
    print(*outputs, sep="\n", file=sys.stderr)
    return codes, outputs


def _command(words, variables, log, plan, before):
    gc.freeze()  # A collection would copy every page that this process shares with the one that it was forked from.
    if plan:
        preflight.make_plan = partial(follow_recipe, plan)
    os.environ.update(variables)
    with Path(log).open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if before:
        exec(before, {})
    sys.exit(main(words))
