"""Prompt a model with tasks, or read answers from a user's file, and grade the answers."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snugfit.console import ProgressNotes, warn
from snugfit.data.examples import Message
from snugfit.data.reasoning import REASONING_KEYS, opens_think
from snugfit.errors import InputError
from snugfit.evaluating.agents import Agent
from snugfit.evaluating.scores import SampleResult, count_cut_off
from snugfit.files.rows import read_all_rows
from snugfit.sampling.episodes import REFUSED
from snugfit.sampling.sampler import Gap, Prompt, SamplingSettings, ToolChat, with_system
from snugfit.tasks.formats.fields import id_text
from snugfit.tasks.gaps import stops_of
from snugfit.tasks.grading import Grader
from snugfit.tasks.task import Edit, Task, Verdict

if TYPE_CHECKING:
    from snugfit.data.rendering import Renderer

_FAULTS_NAMED = 10


@dataclass(frozen=True)
class TaskAnswer:
    """One answer that a model gave to one task. `sample` is its index among the answers to that task, from 0."""

    task_id: str
    sample: int
    completion: str
    finish_reason: str | None = None
    reasoning: str = ""  # The reasoning that a server returned apart from the answer.
    # An answer that is to be sampled again has the limit on tokens at which it was cut, and the one that it gets next.
    limit: int | None = None
    next_limit: int | None = None
    # An episode has its turns after the prompt. Its `completion` is what the tests judge, such as a diff.
    messages: list[Message] = field(default_factory=list)
    verdict: dict[str, Any] | None = None  # the fields of a `Verdict`, if the environment gave one

    @property
    def turns(self) -> int:
        return sum(message.get("role") == "assistant" for message in self.messages) or 1

    @property
    def key(self) -> tuple[str, int]:
        return self.task_id, self.sample


@dataclass(frozen=True)
class Prompting:
    """These options say how an evaluation prompts and samples a model. `n` is the number of answers to each task."""

    settings: SamplingSettings
    n: int = 1
    seed: int = 0
    system: str | None = None
    raw: bool = False  # whether the prompt is sent as plain text, without the chat template
    has_chat_template: bool = True
    can_infill: bool = True
    raises_limit: bool = False  # whether an unfinished answer gets more tokens than `settings` give it
    opens_reasoning: bool = False  # whether the chat template ends a prompt with the tag that opens reasoning
    agent: Agent | None = None  # If there is one, each answer is an episode.

    def for_model(self, renderer: "Renderer | None") -> "Prompting":
        """Return these options with the kinds of prompt that a local model supports. A server has no `renderer`."""
        if self.agent:
            self.agent.check(renderer)
        if renderer is None:
            return self
        chat = [{"role": "user", "content": "Hello."}]
        asks = self.raises_limit and renderer.has_chat_template
        return replace(
            self,
            has_chat_template=renderer.has_chat_template,
            can_infill=renderer.can_infill,
            opens_reasoning=asks and opens_think(renderer.decode(renderer.prompt_ids(chat))),
        )

    def starts_in_reasoning(self, task: Task) -> bool:
        return self.opens_reasoning and isinstance(self.prompt(task), list)

    def continues(self, task: Task) -> bool:
        """Return whether the model gets the task's unfinished code as plain text to continue.

        Otherwise it gets the task as a chat or as a fill-in-the-middle prompt.
        """
        if self.agent:
            return False
        if isinstance(task.check, Edit):
            return True
        if task.suffix is not None:
            return self.raw or not self.can_infill
        return bool(task.stub) and (self.raw or not self.has_chat_template)

    def prompt(self, task: Task) -> Prompt:
        if self.agent:
            return ToolChat(with_system(task.messages, self.system), self.agent.toolbox.schemas)
        if self.continues(task):
            return task.prompt
        if task.suffix is not None:
            return Gap(task.prompt, task.suffix)
        return task.messages[-1]["content"] if self.raw else with_system(task.messages, self.system)

    def stops(self, task: Task) -> tuple[str, ...]:
        """Return the stop strings at which sampling an answer to `task` ends."""
        if not self.continues(task):
            return self.settings.stop
        if isinstance(task.check, Edit):
            return Edit.STOPS
        return task.stops if task.suffix is None else stops_of(task)

    def seed_of(self, task: Task, sample: int) -> int:
        """Return the random seed for answer number `sample` to `task`.

        It depends on no other answer, so an evaluation that is interrupted and resumed gives the same answers.
        """
        return int.from_bytes(hashlib.sha256(json.dumps([self.seed, task.task_id, sample]).encode()).digest()[:7])


def read_answers(file: Path, tasks: Sequence[Task]) -> list[TaskAnswer]:
    """Read a user's file of answers, whose rows have a `task_id` and a `completion`."""
    known = {task.task_id for task in tasks}
    counts: Counter[str] = Counter()
    answers = []
    for place, row in read_all_rows(file, {"task_id"}):
        task_id = id_text(row.get("task_id"), place)
        # Other harnesses call MBPP's task 11 "Mbpp/11".
        if task_id not in known and task_id.lower().startswith("mbpp/"):
            task_id = task_id[len("mbpp/") :]
        if task_id not in known:
            raise InputError(
                f"{place}: no task has the id {task_id}; the tasks' ids look like {tasks[0].task_id}. Check --tasks."
            )
        completion, reason = row.get("completion", row.get("solution")), row.get("finish_reason")
        if not isinstance(completion, str):
            raise InputError(f"{place}: `completion` is missing or is not text. Give the model's answer there.")
        reasoning = next((row[key] for key in REASONING_KEYS if row.get(key) and isinstance(row[key], str)), "")
        reason = reason if isinstance(reason, str) else None
        answers.append(TaskAnswer(task_id, counts[task_id], completion, reason, reasoning, **_episode_in(row)))
        counts[task_id] += 1
    return answers


def _episode_in(row: dict[str, Any]) -> dict[str, Any]:
    """Return the `messages` and the `verdict` of a row that holds an episode as snugfit saves it, and else nothing."""
    messages, verdict = row.get("messages"), row.get("verdict")
    if not (isinstance(messages, list) and messages and all(isinstance(one, dict) for one in messages)):
        return {}
    if messages[0].get("role") != "assistant":
        return {}
    is_verdict = isinstance(verdict, dict) and verdict.keys() == {one.name for one in fields(Verdict)}
    return {"messages": messages, "verdict": verdict if is_verdict else None}


def grade_all(
    grader: Grader, tasks: Sequence[Task], answers: Iterable[TaskAnswer], total: int, author: str = ""
) -> list[SampleResult]:
    """Grade the answers as they arrive, while later ones are being sampled, and return the results in task order.

    `total` is the number of answers to expect, and `author` is the model or file that the messages name.
    """
    prefix = f"{author}: " if author else ""
    positions = {task.task_id: position for position, task in enumerate(tasks)}
    progress, pending, results = ProgressNotes(), [], []
    for answer in answers:
        is_judged = answer.verdict or answer.finish_reason == "refused"
        pending.append(
            (answer, None if is_judged else grader.submit(tasks[positions[answer.task_id]], answer.completion))
        )
        progress.update(f"{prefix}sampled {len(pending)} of {total} answers")
    for answer, future in pending:
        verdict = asdict(future.result()) if future else dict(answer.verdict or asdict(REFUSED))
        verdict |= {"finish_reason": answer.finish_reason, "turns": answer.turns}
        verdict["is_empty"] = not (answer.messages or answer.completion.strip())
        results.append(SampleResult(answer.task_id, answer.sample, **verdict))
        progress.update(f"{prefix}graded {len(results)} of {total} answers")
    results.sort(key=lambda result: (positions[result.task_id], result.sample))

    if faults := [result for result in results if result.status == "grader_error"]:
        warn(f"{prefix}{len(faults)} of {total} answers could not be graded, and are left out of the score.")
        for feedback in list(dict.fromkeys(fault.feedback for fault in faults))[:_FAULTS_NAMED]:
            warn(feedback)
    if cut := count_cut_off(results):
        warn(f"{prefix}{cut} of {total} answers had not finished at the token limit (--max-new-tokens), and fail.")
    return results
