"""Sample a model's answers to tasks, and save each one as soon as it is finished."""

import json
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from snugfit.console import note
from snugfit.errors import DoesNotFitError, InputError
from snugfit.evaluating.agents import Agent, Assignment
from snugfit.evaluating.answers import Prompting, TaskAnswer
from snugfit.sampling.connection import RefusedError
from snugfit.sampling.sampler import BatchSampler, with_system
from snugfit.tasks.answer_limit import CutAnswer
from snugfit.tasks.gaps import cut_to_gap
from snugfit.tasks.task import Task

_Key = tuple[str, int]  # a task's id, and the number of an answer to it
_TOKENS_AT_ONCE = 2**17  # This bounds the cache of a batch of long answers.
# Once this many answers in a row fail to finish even with a higher limit, the rest of their kind are not retried.
_PATIENCE = {"promising": 6, "doubtful": 2}


def sample_answers(
    sampler: Callable[[], BatchSampler], tasks: Sequence[Task], prompting: Prompting, file: Path
) -> Generator[TaskAnswer, None, None]:
    """Yield `prompting.n` answers to each task. Those that are saved in `file` come first, and the rest are sampled.

    New answers are appended to `file`. `sampler` is a function that returns the model's sampler. It is called only if
    an answer is missing, so a complete file needs no model to be loaded.
    """
    return _Sampling(sampler, tasks, prompting, file).answers()


def cut_answers_file(file: Path) -> Path:
    """Return where the answers for `file` are kept that were cut off, and are to be sampled with a higher limit."""
    return file.with_name(f"{file.name}.cut")


def read_saved_answers(file: Path) -> list[TaskAnswer]:
    """Read the answers that an earlier evaluation saved in `file`, and cut off its last line if that is incomplete."""
    if not file.exists():
        return []
    with file.open("rb+") as stream:
        content = stream.read()
        # If the process was killed, the last line may be incomplete.
        whole = content[: content.rfind(b"\n") + 1]
        stream.truncate(len(whole))
    try:
        return [TaskAnswer(**json.loads(line)) for line in whole.splitlines()]
    except (ValueError, TypeError):
        raise InputError(f"The saved samples in {file} are damaged. Move the file away to sample again.") from None


class _Sampling:
    """One call of `sample_answers`. It samples every missing answer, and then gives unfinished ones more tokens."""

    def __init__(
        self, sampler: Callable[[], BatchSampler], tasks: Sequence[Task], prompting: Prompting, file: Path
    ) -> None:
        self._sampler, self._prompting, self._file = sampler, prompting, file
        self._missing = {(task.task_id, sample): task for task in tasks for sample in range(prompting.n)}
        self._cut: dict[_Key, TaskAnswer] = {}  # Each of these waits to be sampled again, with its `next_limit`.

    def answers(self) -> Generator[TaskAnswer, None, None]:
        for answer in read_saved_answers(self._file):
            if self._missing.pop(answer.key, None):
                yield answer
        earlier = read_saved_answers(cut_answers_file(self._file))
        self._cut = {answer.key: answer for answer in earlier if answer.key in self._missing}
        new = [key for key in self._missing if key not in self._cut]
        if self._prompting.agent:
            yield from self._play(self._prompting.agent, new)
            return
        yield from self._sample(new, self._prompting.settings.max_new_tokens)

        kinds = defaultdict(list)
        for key in filter(self._cut.__contains__, self._missing):
            kinds["promising" if self._as_cut(self._cut[key]).is_promising else "doubtful"].append(key)
        if self._cut:
            note(f"{len(self._cut)} answers are unfinished, and get more tokens. --max-new-tokens sets a fixed limit.")
        for kind, keys in kinds.items():
            yield from self._sample_longer(keys, _PATIENCE[kind])

    def _play(self, agent: Agent, keys: list[_Key]) -> Iterator[TaskAnswer]:
        if not keys:
            return
        prompting, assignments = self._prompting, []
        for key in keys:
            task = self._missing[key]
            assignments.append(
                Assignment(task, with_system(task.messages, prompting.system), prompting.seed_of(task, key[1]))
            )
        for index, episode in agent.play(self._sampler(), prompting.settings, assignments):
            answer = TaskAnswer(*keys[index], episode.answer, episode.finish_reason, messages=episode.messages)
            if isinstance(episode.judged, str):
                yield self._keep(replace(answer, completion=episode.judged))
            elif episode.judged.status == "grader_error":  # It is not saved, so that the same command plays it again.
                yield replace(answer, verdict=asdict(episode.judged))
            else:
                yield self._keep(replace(answer, verdict=asdict(episode.judged)))

    def _sample_longer(self, keys: list[_Key], patience: int) -> Iterator[TaskAnswer]:
        """Sample the cut-off answers `keys` again with higher limits on tokens, in batches of growing size.

        Once `patience` answers in a row have stayed unfinished, the rest are yielded as they are.
        """
        size, in_vain = 2, 0
        while keys and in_vain < patience:
            batch, keys = keys[:size], keys[size:]
            in_vain, size = in_vain + len(batch), 2 * size
            for answer in self._up_to_the_last_limit(batch):
                if answer.finish_reason != "length":
                    in_vain = 0
                yield answer
        for key in keys:
            yield self._keep(self._cut[key])

    def _up_to_the_last_limit(self, keys: list[_Key]) -> Iterator[TaskAnswer]:
        """Sample the answers `keys` with ever higher limits, until each has finished or can get no more tokens."""
        while limits := {key: self._cut[key].next_limit or 0 for key in keys if key in self._cut}:
            limit = min(limits.values())
            batch = [key for key in limits if limits[key] == limit][: _TOKENS_AT_ONCE // limit]
            try:
                yield from self._sample(batch, limit)
            except (RefusedError, DoesNotFitError):  # The limit is beyond the server's context, or the memory.
                for answer in [self._cut[key] for key in batch if key in self._cut]:
                    if answer.next_limit != limit:
                        continue
                    if limit // 2 > self._as_cut(answer).limit:
                        self._cut[answer.key] = replace(answer, next_limit=limit // 2)
                    else:
                        yield self._keep(answer)

    def _sample(self, keys: list[_Key], limit: int) -> Iterator[TaskAnswer]:
        """Sample the answers `keys` with at most `limit` tokens, and yield those that need no higher limit."""
        prompting, by_stops = self._prompting, defaultdict(list)
        for key in keys:
            by_stops[prompting.stops(self._missing[key])].append((self._missing[key], key[1]))
        for stops, wanted in sorted(by_stops.items(), key=lambda group: group[0]):
            prompts, seeds = [prompting.prompt(task) for task, _ in wanted], [prompting.seed_of(*one) for one in wanted]
            settings = replace(prompting.settings, max_new_tokens=limit, stop=stops)
            for index, generation in self._sampler().as_finished(prompts, settings, seeds):
                task, sample = wanted[index]
                text = generation.text
                if task.suffix is not None and prompting.continues(task):
                    text = cut_to_gap(text, task)
                reason = generation.finish_reason if text == generation.text else "stop"
                answer = TaskAnswer(task.task_id, sample, text, reason, generation.reasoning)
                fills_the_context = 0 < len(generation.ids) < limit
                if prompting.raises_limit and reason == "length" and not fills_the_context:
                    answer = replace(answer, limit=limit)
                    next_limit = self._as_cut(answer).next_limit(task, is_local=bool(generation.ids))
                    answer = replace(answer, next_limit=next_limit)
                if answer.next_limit:
                    _append(answer, cut_answers_file(self._file))
                    self._cut[answer.key] = answer
                else:
                    yield self._keep(answer)

    def _keep(self, answer: TaskAnswer) -> TaskAnswer:
        """Save `answer` as the model's final one."""
        self._cut.pop(answer.key, None)
        answer = replace(answer, limit=None, next_limit=None)
        _append(answer, self._file)
        return answer

    def _as_cut(self, answer: TaskAnswer) -> CutAnswer:
        starts_in_reasoning = self._prompting.starts_in_reasoning(self._missing[answer.key])
        return CutAnswer(answer.completion, answer.reasoning, answer.limit or 0, starts_in_reasoning)


def _append(answer: TaskAnswer, file: Path) -> None:
    optional = ("reasoning", "limit", "next_limit", "messages", "verdict")
    line = {key: value for key, value in asdict(answer).items() if value or key not in optional}
    with file.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps(line) + "\n")
