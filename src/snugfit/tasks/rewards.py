"""Score an answer with the user's own functions, and add up several rewards by their weights."""

import copy
import math
import numbers
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from itertools import repeat
from typing import Any

from snugfit.errors import InputError
from snugfit.files.python_functions import shown_name
from snugfit.recipe.schema import ObjectiveKeys
from snugfit.tasks.function_calls import CalledFunction, UserFunction
from snugfit.tasks.task import MOST_FEEDBACK, Verdict
from snugfit.tasks.user_functions import load_function
from snugfit.text import without_surrogates

# A reward, which is None if the answer could not be scored, and feedback on the answer.
Score = tuple[float | None, str]
# A check starts to score an answer, given that answer, the whole response and the question. It returns a
# function that waits a given number of seconds for the score, and then raises TimeoutError.
Check = Callable[[str, str, dict[str, Any]], Callable[[float], Score]]
# The weighted sum of the rewards, all their feedback, and each reward by its name if there are several.
TotalScore = tuple[float | None, str, dict[str, float]]
_ANSWERS = {"completion", "response"}
_LARGEST_REWARD = 1e30  # The mean and the variance of larger rewards could overflow.


class WeightedRewards:
    """Scores an answer with every reward in `objective.reward`. The user's functions are called in `pool`.

    `tests` is the check that runs a task's tests, and is needed if `tests` is one of the rewards.
    """

    def __init__(self, settings: ObjectiveKeys, pool: Executor, tests: Check | None) -> None:
        self._pool, self._tests = pool, tests
        self._functions = {location: RewardFunction(location) for location in settings.reward_functions}
        self._weights = dict(zip(settings.rewards, settings.reward_weights or repeat(1.0), strict=False))
        self._names: dict[str, str] = {}  # what each reward is called in the metrics
        for number, location in enumerate(settings.rewards, start=1):
            name = location.rpartition(":")[2]
            self._names[location] = f"{name}_{number}" if name in self._names.values() else name

    def __call__(
        self, answer: str, response: str, question: dict[str, Any], judged: Verdict | str
    ) -> Callable[[float], TotalScore]:
        """Start to score an answer. Like a `Check`, this returns a function that waits for the result.

        `judged` is the text that the tests are to judge, or the verdict of an environment, which takes their place.
        """
        if isinstance(judged, Verdict) and judged.status == "grader_error":
            return lambda _: (None, judged.feedback, {})
        given = answer, response, question
        calls = {location: self._pool.submit(one.in_time, *given) for location, one in self._functions.items()}
        tested: Callable[[float], Score] | None = None
        if "tests" in self._weights and isinstance(judged, Verdict):
            tested = partial(_score_of, judged)
        elif "tests" in self._weights and isinstance(judged, str) and self._tests:
            tested = self._tests(judged, response, question)

        def wait(seconds: float) -> TotalScore:
            scores = {location: call.result(seconds) for location, call in calls.items()}
            if tested:
                reward, feedback = tested(seconds)
                scores["tests"] = None if reward is None else (reward, feedback)
            return self._total(scores)

        return wait

    def _total(self, scores: dict[str, Score | None]) -> TotalScore:
        """Add up the rewards. A score of None is a check that could not finish, which leaves the answer out.

        A function that itself returns None does not apply to this answer, and the other rewards still count, as in TRL.
        """
        finished = {location: score for location in self._weights if (score := scores[location])}
        rewards = {location: reward for location, (reward, _) in finished.items() if reward is not None}
        is_scored = rewards and len(finished) == len(scores)
        total = sum(self._weights[location] * reward for location, reward in rewards.items()) if is_scored else None
        feedback = "\n\n".join(text for _, text in finished.values() if text)
        by_name = {self._names[location]: reward for location, reward in rewards.items()}
        return total, feedback, by_name if len(scores) > 1 else {}


def _score_of(verdict: Verdict, _seconds: float) -> Score:
    return float(verdict.passed) if verdict.reward is None else verdict.reward, verdict.feedback


class RewardFunction:
    """Calls the user's reward function with the arguments that its parameters ask for by name.

    These may be `completion`, `response`, `prompt`, `messages`, `row`, or any column of the row. A function that takes
    `completions` was written for TRL, and is given each answer as a batch of one. One that takes `solution_str` was
    written for verl. Unless `function` is given, it is imported from `location` into this process.
    """

    def __init__(self, location: str, key: str = "objective.reward", function: CalledFunction | None = None) -> None:
        self._function = function or UserFunction(location, load_function(location, key))
        self._name = shown_name(location)
        parameters = self._function.signature.parameters.values()
        self._takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        self._names = {one.name for one in named}
        self._needed = [one.name for one in named if one.default is one.empty]
        self._takes_batches = "completions" in self._names
        # Otherwise `score(text)` would be given the row's column of that name, and score every answer alike.
        if not self._names & {*_ANSWERS, "completions", "solution_str"} and (named or not self._takes_all):
            raise InputError(
                f"{self._name} takes ({', '.join(one.name for one in parameters)}), and none of these is the model's "
                "answer. Name that parameter `completion`."
            )

    def arguments(self, answer: str, response: str, question: dict[str, Any]) -> dict[str, Any]:
        """Return the function's keyword arguments, or raise if it needs one that this row cannot supply."""
        row, messages = copy.deepcopy((question["row"], question["messages"]))  # Other answers share this question.
        if self._takes_batches:
            known = {name: [value] for name, value in (row | _as_in_trl(answer, row, messages)).items()}
        else:
            known = row | {"completion": answer, "response": response, "prompt": messages[-1]["content"]}
            known |= {"messages": messages, "row": row}
            if "solution_str" in self._names:
                known |= _as_in_verl(response, row)
        if missing := [name for name in self._needed if name not in known]:
            raise InputError(
                f"{self._name} takes `{missing[0]}`, which is not among what it can be given: "
                f"{', '.join(known)}. Rename that parameter, or give it a default."
            )
        if self._names >= _ANSWERS and "row" not in self._names and (hidden := sorted(_ANSWERS & row.keys())):
            raise InputError(
                f"{self._name} takes `completion` and `response`, and both are what the model wrote. For the "
                f"column `{hidden[0]}`, take `row` and read row[{hidden[0]!r}]."
            )
        return {name: value for name, value in known.items() if self._takes_all or name in self._names}

    def __call__(self, answer: str, response: str, question: dict[str, Any]) -> Score:
        return self.in_time(answer, response, question) or (None, "")

    def in_time(self, answer: str, response: str, question: dict[str, Any]) -> Score | None:
        """Return the function's score, or None if the call was ended by `objective.function_timeout`."""
        outcome = self._function(self.arguments(answer, response, question))
        if outcome.timed_out:
            return None
        if cause := outcome.error_with_line or outcome.error:
            raise InputError(
                f"{self._name} raised {cause} for the answer {answer[:200]!r}. Fix it, and run the same command."
            )
        return as_score(outcome.value, self._name, self._takes_batches)


def as_score(result: Any, name: str, is_batch: bool = False) -> Score:
    """Convert what the user's function `name` returned to a reward and its feedback, and refuse anything else."""
    result = result.tolist() if hasattr(result, "tolist") else result
    score, feedback = result, None
    if is_batch and isinstance(score, list | tuple) and len(score) == 1:
        (score,) = score
    if isinstance(score, dict):
        score, feedback = score.get("score", score), score.get("feedback")
    elif isinstance(score, list | tuple) and len(score) == 2 and not isinstance(score[1], numbers.Real):
        score, feedback = score
    score = score.item() if getattr(score, "ndim", None) == 0 else score  # a NumPy or torch scalar
    if isinstance(score, int | float) and _LARGEST_REWARD < abs(score) < math.inf:
        raise InputError(
            f"{name} returned a reward beyond ±{_LARGEST_REWARD:g}, which is too large to compute with. "
            "Scale it down, or clip it."
        )
    if score is not None and not (isinstance(score, numbers.Real) and math.isfinite(score)):
        raise InputError(
            f"{name} returned {result!r:.200} for one answer. Return a finite number, a number and its "
            "feedback, or None to leave the answer out."
        )
    text = without_surrogates(str(feedback or "")[:MOST_FEEDBACK])
    return None if score is None else float(score), text


def _as_in_trl(answer: str, row: dict[str, Any], messages: list[dict[str, Any]]) -> dict[str, Any]:
    if isinstance(row.get("prompt", row.get("messages")), list):
        return {"prompts": messages, "completions": [{"role": "assistant", "content": answer}]}
    return {"prompts": messages[-1]["content"], "completions": answer}


def _as_in_verl(response: str, row: dict[str, Any]) -> dict[str, Any]:
    known = {"solution_str": response, "data_source": row.get("data_source"), "extra_info": row.get("extra_info") or {}}
    if isinstance(reward := row.get("reward_model"), dict):
        known["ground_truth"] = reward.get("ground_truth")
    return known
