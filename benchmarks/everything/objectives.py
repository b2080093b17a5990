"""The cases of `train`: one step of each objective, beside TRL's trainer for it on the same rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.everything.case import RECIPE, Call, Case, Peer
from benchmarks.everything.inputs import Inputs, Row
from benchmarks.objectives import grpo_speed

_REWARD = f"{grpo_speed.__file__}:arbitrary"
_TRAINERS = {
    "sft": "trl import SFTTrainer",
    "dpo": "trl import DPOTrainer",
    "grpo": "trl import GRPOTrainer",
    "distill": "trl import DistillationTrainer",
    "sdft": "trl.experimental.sdft import SDFTTrainer",
    "sdpo": "trl.experimental.sdpo import SDPOTrainer",
}


def _case(inputs: Inputs, described: str, rows: list[Row], objective: dict[str, Any]) -> Case:
    name = objective["name"]
    imports = f"from {_TRAINERS[name]}; from transformers import LlamaForCausalLM; import peft"
    work = Call("benchmarks.everything.trl_runs:train", inputs.model, rows, objective)
    peer = Peer(f"TRL's {_TRAINERS[name].split()[-1]}", imports, work)
    recipe = inputs.training(name, rows, {"objective": objective})
    return Case(described, ["train", RECIPE], peer, Call("snugfit:train", RECIPE), recipe)


def sft(inputs: Inputs, is_large: bool) -> Case:
    rows = inputs.answers(12 if is_large else 2)
    return _case(inputs, f"{len(rows)} rows", rows, {"name": "sft"})


def dpo(inputs: Inputs, is_large: bool) -> Case:
    rows = inputs.pairs(4 if is_large else 1)
    return _case(inputs, f"{len(rows)} x 2 answers", rows, {"name": "dpo", "beta": 0.1})


def sampled(name: str, inputs: Inputs, is_large: bool) -> Case:
    """Returns the case of an objective that samples. The model is its own teacher in `distill`."""
    own: dict[str, Any] = {
        "grpo": {"reward": _REWARD, "beta": 0.04},  # With a KL term, the reference is timed too.
        "distill": {"teacher": inputs.model},
        "sdft": {},
        "sdpo": {"reward": _REWARD, "success_score": 0},  # Every response then has another as its hint.
    }[name]
    responses, tokens = (4, 32) if is_large else (2, 8)
    group = responses if "reward" in own else 1
    rows = inputs.answers(responses // group)
    if name != "sdft":
        rows = [{"prompt": row["prompt"]} for row in rows]
    objective = {"name": name, "group_size": group, "max_new_tokens": tokens} | own
    return _case(inputs, f"{len(rows)} x {group} responses of {tokens} tokens", rows, objective)


CASES: dict[str, Callable[[Inputs, bool], Case]] = {"train sft": sft, "train dpo": dpo} | {
    f"train {name}": partial(sampled, name) for name in ("grpo", "distill", "sdft", "sdpo")
}
