"""One step of each objective in TRL, with the settings that match snugfit's defaults."""

from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer
from trl import (
    DistillationConfig,
    DistillationTrainer,
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    SFTConfig,
    SFTTrainer,
)
from trl.experimental.sdft import SDFTConfig, SDFTTrainer
from trl.experimental.sdpo import SDPOConfig, SDPOTrainer

from benchmarks.everything.inputs import Row
from benchmarks.everything.plain_runs import load_model, precision
from benchmarks.objectives.grpo_speed import arbitrary
from benchmarks.peers.harness import load, trainer_arguments

# Larger micro-batches pad more than they gain on a CPU. There is no time here for a trial, as sft.speed makes.
_MICRO_BATCH = 2


def reward(completions: list, **_: object) -> list[float]:
    return [arbitrary(turns[0]["content"]) for turns in completions]


def train(model: str, rows: list[Row], objective: dict[str, Any]) -> None:
    """Takes one step on all the rows, and saves the adapter. `objective` is that section of snugfit's recipe."""
    name, group = objective["name"], objective.get("group_size", 1)
    job = {"model": model, "precision": precision(), "rank": 16, "folder": "."}
    micro_batch = 1 if name == "dpo" else _MICRO_BATCH  # A pair is two rows.
    usual = trainer_arguments(job, [rows * group], micro_batch) | {"activation_checkpointing": False}
    if tokens := objective.get("max_new_tokens"):
        usual["max_completion_length"] = tokens
    if name == "sdft":
        rows = [{"prompt": row["prompt"], "privileged_context": row["completion"][0]["content"]} for row in rows]
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left" if tokens else "right")
    given = {"model": load(job), "train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    match name:
        case "sft":
            trainer = SFTTrainer(args=SFTConfig(**usual, padding_free=True, max_length=None), **given)
        case "dpo":
            trainer = DPOTrainer(args=DPOConfig(**usual, beta=objective["beta"]), **given)
        case "grpo":
            settings = GRPOConfig(**usual, num_generations=group, beta=objective["beta"])
            trainer = GRPOTrainer(reward_funcs=reward, args=settings, **given)
        case "distill":
            teacher = load_model(objective["teacher"])
            trainer = DistillationTrainer(teacher_model=teacher, args=DistillationConfig(**usual, beta=0.0), **given)
        case "sdft":
            own = {"distillation_mode": "full_logits", "distillation_topk": None, "distillation_alpha": 0.0}
            own |= {"teacher_model_kind": "ema", "num_loss_tokens_to_skip": 3}
            trainer = SDFTTrainer(args=SDFTConfig(**usual, num_generations=group, **own), **given)
        case "sdpo":
            own = {"distillation_mode": "topk_logits", "distillation_topk": 20, "distillation_add_tail": True}
            own["success_reward_threshold"] = objective["success_score"]
            trainer = SDPOTrainer(reward_funcs=reward, args=SDPOConfig(**usual, num_generations=group, **own), **given)
    trainer.train()
    trainer.save_model()
