"""Rollouts are responses to learn from. They are sampled in groups, may call tools, and are scored as they finish."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from snugfit.console import warn
from snugfit.data.reasoning import opens_think
from snugfit.data.rendering import Renderer
from snugfit.data.store import Split
from snugfit.errors import InputError
from snugfit.recipe import Recipe
from snugfit.sampling.episodes import Episode, Rules
from snugfit.sampling.playing import Cast, stage_for
from snugfit.sampling.responses import Response
from snugfit.sampling.sampler import Generation, SamplingSettings
from snugfit.sampling.speakers import OPENING_TOKENS, Opening, TokenSpeaker
from snugfit.tasks.answer_limit import CutAnswer
from snugfit.tasks.environments.environment import Scene
from snugfit.tasks.environments.toolbox import Toolbox
from snugfit.tasks.formats import task_from
from snugfit.tasks.grading import Grader, tests_check
from snugfit.tasks.rewards import TotalScore, WeightedRewards
from snugfit.tasks.sandbox import Sandbox
from snugfit.tasks.task import Verdict
from snugfit.tasks.trust import Trust

T = TypeVar("T")

_THREADS = 16
_SECONDS_BETWEEN_LOOKS = 0.25
# Runs a job on each process's share of some items, and gives every process all the results, in order.
Spread = Callable[[Callable[[Sequence[Any]], list[Any]], Sequence[Any]], list[Any]]


class TokenSampler(Protocol):
    """A sampler that takes token ids, and returns token ids with their log-probabilities."""

    context: int | None

    def as_finished(
        self, prompts: Sequence[list[int]], settings: SamplingSettings, seeds: Sequence[int], limits: Sequence[int]
    ) -> Iterator[tuple[int, Generation]]: ...


@dataclass(frozen=True)
class _Request:
    number: int  # The prompt's index in the whole step, which is the same whichever process samples it.
    prompt: list[int]
    limit: int
    size: int  # how many responses it gets
    question: dict[str, Any] | None = None


@dataclass(frozen=True)
class _Member:
    """One of the responses to a request."""

    request: _Request
    number: int
    response: Response


# Each response as it ends, with the text that its tests are to judge, or else with its environment's verdict.
_Finished = Generator[tuple[_Member, Verdict | str], None, None]


class Rollouts:
    """Samples the responses of each training step, runs their tool calls, and scores them.

    The random seeds are derived from the step's number, so a checkpoint needs no state from this object.
    """

    def __init__(self, sampler: TokenSampler, renderer: Renderer, recipe: Recipe, spread: Spread) -> None:
        self.renderer, self.context = renderer, sampler.context or math.inf
        self.begin(0)
        self._sampler, self._settings, self._seed, self.spread = sampler, recipe.objective, recipe.seed, spread
        self._toolbox = Toolbox(recipe.objective.tools)
        self._faults: set[str] = set()  # why episodes could not be judged, as far as the user has been told
        self._trust, self._held = Trust.of(recipe), ExitStack()
        # This is called while a check or a tool is awaited. It may raise an exception to abandon the step.
        self.while_waiting: Callable[[], None] = lambda: None

    def __enter__(self) -> Self:
        settings, self._pool = self._settings, ThreadPoolExecutor(_THREADS)
        self._held.callback(self._pool.shutdown, wait=False, cancel_futures=True)
        self._grader = self._held.enter_context(Grader(trust=self._trust)) if settings.rows_are_tasks else None
        self._sandbox = self._held.enter_context(closing(Sandbox(self._trust)))
        tests = tests_check(self._grader, can_infill=self.renderer.can_infill) if self._grader else None
        self._check = WeightedRewards(settings, self._pool, tests)
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def begin(self, step: int) -> None:
        self._step = step
        self._seconds = {"sampling": 0.0, "checking": 0.0}  # "checking" is the wait for checks and tools.

    def shares_of(self, step_seconds: float) -> dict[str, float]:
        seconds = self._seconds | {"training": step_seconds - sum(self._seconds.values())}
        return {f"{part}_share": spent / step_seconds for part, spent in seconds.items()}

    def graded(
        self,
        split: Split,
        rows: Sequence[int],
        greedy: bool = False,
        first_number: int = 0,
        sizes: Sequence[int] | None = None,
    ) -> list[list[Response]]:
        """Sample and score several responses to the prompt of each of `rows`, and return them grouped by prompt.

        `rows` are indices into `split`, the prepared training or validation data. With `greedy`, each prompt gets a
        single greedy response. Otherwise `sizes` may give their numbers. If the objective has no reward, the responses
        are not scored. The prompts are numbered from `first_number`, so that a step's second call gets other seeds.
        """
        sizes = sizes or [1 if greedy else self._settings.group_size] * len(rows)
        requests = []
        for number, (index, size) in enumerate(zip(rows, sizes, strict=True), first_number):
            prompt = split[index][0].input_ids.tolist()
            requests.append(
                _Request(number, prompt, self._limit(self.context - len(prompt)), size, split.question(index))
            )
        return self.spread(partial(self._groups, greedy), requests)

    def ungraded(self, prompts: Sequence[list[int]], room: Sequence[float]) -> list[list[Response]]:
        size = self._settings.group_size
        requests = [_Request(number, prompt, self._limit(room[number]), size) for number, prompt in enumerate(prompts)]
        return self.spread(partial(self._groups, False), requests)

    def _limit(self, room: float) -> int:
        if room < 1:
            raise InputError(
                f"A prompt leaves no room for a response in the model's {self.context:,} tokens. "
                "Lower data.max_length, and choose a new `output`."
            )
        return int(min(room, self._settings.max_new_tokens))

    def _groups(self, greedy: bool, requests: Sequence[_Request]) -> list[list[Response]]:
        groups = [[_Member(one, number, Response(one.prompt)) for number in range(one.size)] for one in requests]
        members = [member for group in groups for member in group]
        settings = SamplingSettings(self._settings.max_new_tokens, 0.0 if greedy else self._settings.temperature)
        sample = self._episodes if self._settings.tools else self._single_turns
        checks: dict[Response, Callable[[float], TotalScore]] = {}
        started, waited = time.perf_counter(), self._seconds["checking"]
        with closing(sample(members, settings)) as finished:
            for member, judged in finished:
                response = member.response
                if self._settings.is_rewarded and (question := member.request.question):
                    checks[response] = self._check(
                        response.answer, self.renderer.decode(response.ids), question, judged
                    )
        sampled = time.perf_counter()
        self._seconds["sampling"] += sampled - started - (self._seconds["checking"] - waited)

        for response, score in checks.items():
            response.reward, response.feedback, response.rewards = self._awaited(score)
        self._seconds["checking"] += time.perf_counter() - sampled
        return [[member.response for member in group] for group in groups]

    def _single_turns(self, members: list[_Member], settings: SamplingSettings) -> _Finished:
        prompts, limits = [one.request.prompt for one in members], [one.request.limit for one in members]
        seeds = [self._seed_of(one.request.number, one.number, 0) for one in members]
        for index, generation in self._sampler.as_finished(prompts, settings, seeds, limits):
            response = members[index].response
            response.add_sampled(generation)
            response.answer = self.renderer.decode_answer(generation.ids)
            response.is_cut_off = generation.finish_reason == "length"
            yield members[index], response.answer

    def _episodes(self, members: list[_Member], settings: SamplingSettings) -> _Finished:
        rules, casts = Rules(self._toolbox, self._settings.max_turns, self._settings.max_parallel_calls), []
        for member in members:
            request, question = member.request, member.request.question
            assert question
            seed_of = partial(self._seed_of, request.number, member.number)
            opening = Opening(question["messages"], self._toolbox.schemas, request.limit, seed_of)
            speaker = partial(TokenSpeaker, renderer=self.renderer, opening=opening, response=member.response)
            if member.number == 0:
                scene = scene_of(question, self._sandbox, self._settings.function_timeout)
            casts.append(Cast(Episode(rules, scene), speaker))
        longest = max((len(one.request.prompt) + one.request.limit for one in members), default=0)
        stage = stage_for(self._sampler, settings, casts, longest, self.while_waiting)
        with closing(stage.play()) as ended:
            for index in ended:
                episode, response = casts[index].episode, members[index].response
                response.answer, response.messages = episode.answer, episode.messages
                response.is_cut_off = episode.finish_reason == "length"
                self._warn_if_unjudged(episode.judged)
                yield members[index], episode.judged
        self._seconds["checking"] += stage.waited

    def _warn_if_unjudged(self, judged: Verdict | str) -> None:
        if isinstance(judged, Verdict) and judged.status == "grader_error" and judged.feedback not in self._faults:
            self._faults.add(judged.feedback)
            warn(f"An episode could not be judged, and is left out. {judged.feedback}")

    def is_unfinished(self, response: Response) -> bool:
        """Return whether the limit on tokens cut `response` off while it was still reasoning or writing its code."""
        if not response.is_cut_off:
            return False
        opening = self.renderer.decode(response.prompt[-OPENING_TOKENS:])
        return CutAnswer(response.answer, "", len(response.ids), opens_think(opening)).is_promising

    def _awaited(self, result: Callable[[float], T]) -> T:
        while True:
            with suppress(TimeoutError):
                return result(_SECONDS_BETWEEN_LOOKS)
            self.while_waiting()

    def _seed_of(self, *place: int) -> int:
        return int(np.random.SeedSequence([self._seed, self._step, *place]).generate_state(1, np.uint64)[0])


def scene_of(question: dict[str, Any], sandbox: Sandbox, timeout: float | None) -> Scene:
    """Return what an environment is told about a row of the training data, which need not be a task."""
    try:
        task = task_from(question["row"], "The task")
    except InputError:
        task = None
    return Scene(question["row"], task, question.get("files", {}), sandbox, timeout)
