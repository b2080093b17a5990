"""List the training objectives. Each has a record of its recipe keys, its defaults and what it needs to run."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal

# These are the parts that an objective may need. A `sampler` generates responses, and a `reward` scores them. The
# `reference` is the model as the run began, and the `teacher` is a moving average of the model's weights. An
# `other_model` is a teacher with weights of its own.
Need = Literal["sampler", "reward", "reference", "teacher", "other_model"]
# These keys describe a vLLM server. Every objective takes them, because every run can score `eval.tasks`.
SERVER_KEYS = ("sampler_url", "sampler_command", "sampler_args", "sampler_cards")
_TOOL_KEYS = "tools max_turns max_parallel_calls function_timeout"
# An agent in a shell reads files and runs tests before it answers, so it gets these limits by default.
AGENT_TURNS, AGENT_TOKENS = 30, 16384
# An objective that needs one of those parts accepts these keys in the recipe's `objective` section.
_KEYS_FOR: dict[Need, str] = {
    "sampler": "group_size temperature max_new_tokens updates_per_batch sample_ahead",
    "reward": f"reward reward_weights success_score {_TOOL_KEYS}",
    "reference": "beta",
    "teacher": "divergence top_k teacher_rate",
    "other_model": "teacher teacher_url teacher_weights divergence top_k",
}


@dataclass(frozen=True)
class ObjectiveRecord:
    """Describes one objective. Adding it to `OBJECTIVES` makes it a value of `objective.name`."""

    # A subclass of `objectives.objective.Objective`. The built-in ones are named as `module:Class`, so that a recipe
    # can be read without importing torch.
    implementation: type | str
    # The default learning rates, for an adapter and for full tuning.
    learning_rate: float
    full_learning_rate: float = 1e-6
    # What each row of the data holds: a prompt with one answer, with a chosen and a rejected answer, or alone.
    rows: Literal["answers", "pairs", "prompts"] = "answers"
    needs: Collection[Need] = ()
    extra_keys: Collection[str] = ()  # The `objective` keys that it accepts besides those of its `needs`.
    # Its defaults for the `objective` keys, where they differ from those in schema.py.
    defaults: dict[str, Any] = field(default_factory=dict)
    # Given the recipe's `objective` section, this returns further defaults, which depend on its other keys.
    dependent_defaults: Callable[[Any], dict[str, Any]] = lambda _: {}
    # Given the recipe's `objective` section, this returns an error message, or None if the values are valid.
    why_invalid: Callable[[Any], str | None] = lambda _: None
    # A supervised objective trains on the rows as they are. Only such an objective uses dropout. The others
    # compare the model's probabilities with a second set, and dropout would add noise to that.
    is_supervised: bool = False
    # Whether `learning_rate` is for a width of 4,096 and an alpha of 32, and is scaled for others.
    scales_rate: bool = False
    loss_remark: str = ""  # The report shows this beside the chart of the loss.
    # This is the advice when step after step has no gradient, for example because all rewards are equal.
    no_signal_advice: str = "Read the responses in rollouts.jsonl."
    collapse_remedy: str = "fewer steps"  # What to suggest when the reward falls far below its best value.

    @property
    def keys(self) -> set[str]:
        """The keys of the recipe's `objective` section that apply to this objective."""
        of_needs = (key for need in self.needs for key in _KEYS_FOR[need].split())
        return {"name", "sampler", *SERVER_KEYS, *self.extra_keys, *of_needs}

    def defaults_given(self, section: Any) -> dict[str, Any]:
        """Return this objective's defaults for a recipe whose `objective` section is `section`."""
        of_agent = {"max_turns": AGENT_TURNS, "max_new_tokens": AGENT_TOKENS} if section.has_shell else {}
        return self.defaults | of_agent | self.dependent_defaults(section)


OBJECTIVES = {
    "sft": ObjectiveRecord("snugfit.objectives.sft:Sft", 3e-4, 2e-5, is_supervised=True, scales_rate=True),
    "dpo": ObjectiveRecord(
        "snugfit.objectives.dpo:Dpo",
        learning_rate=2e-5,
        rows="pairs",
        needs=["reference"],
        defaults={"beta": 0.1},
        why_invalid=lambda keys: None if keys.beta else "with a `beta` of 0, dpo learns nothing. 0.1 is usual",
    ),
    "grpo": ObjectiveRecord(
        "snugfit.objectives.grpo:Grpo",
        learning_rate=2e-5,
        rows="prompts",
        needs=["sampler", "reward", "reference"],
        extra_keys=["clip", "select_prompts"],
        why_invalid=lambda keys: (
            "grpo compares the answers of a group, so `group_size` must be 2 or more" if keys.group_size < 2 else None
        ),
        loss_remark="near 0 is normal",
        no_signal_advice="The responses to each prompt all got the same reward; rollouts.jsonl shows some. "
        "If all fail, train with sft first, or raise objective.group_size or objective.max_new_tokens. "
        "If all pass, the tasks are too easy.",
        collapse_remedy="objective.beta=0.01",
    ),
    "sdpo": ObjectiveRecord(
        "snugfit.objectives.sdpo:Sdpo",
        learning_rate=3e-5,
        rows="prompts",
        needs=["sampler", "reward", "teacher"],
        extra_keys=["select_prompts"],
        no_signal_advice="No response had feedback, or a sibling that reached objective.success_score; rollouts.jsonl "
        "shows some. Lower that score, have the reward function return feedback, or train with sft first.",
        collapse_remedy="a lower objective.teacher_rate",
    ),
    "sdft": ObjectiveRecord(
        "snugfit.objectives.sdft:Sdft",
        learning_rate=1e-4,
        full_learning_rate=1e-5,
        needs=["sampler", "teacher"],
        extra_keys=["generate_from_teacher"],
        defaults={"group_size": 1, "divergence": "forward_kl", "top_k": None, "teacher_rate": 0.01},
        loss_remark="divergence from the teacher",
        no_signal_advice="Every response ends within 3 tokens. Check the prompts and objective.max_new_tokens.",
    ),
    "distill": ObjectiveRecord(
        "snugfit.objectives.distill:Distill",
        learning_rate=1e-4,
        full_learning_rate=1e-5,
        rows="prompts",
        needs=["sampler", "other_model"],
        extra_keys=_TOOL_KEYS.split(),
        defaults={"group_size": 1, "top_k": None},
        # The reverse KL teaches a weak student little, but it is all that a server's scores allow.
        dependent_defaults=lambda keys: {} if keys.teacher_url else {"divergence": "forward_kl"},
        loss_remark="divergence from the teacher",
    ),
}
