"""`evaluate` samples a model's answers, runs them against the tests, scores them and compares two models."""

import gc
import math
import os
import signal
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from snugfit.console import note
from snugfit.errors import InputError, os_errors_explained
from snugfit.evaluating.agents import Agent, Tools, agent_with, suited_to
from snugfit.evaluating.answers import Prompting, TaskAnswer, grade_all, read_answers
from snugfit.evaluating.bare_prompts import load_tasks_or_prompts
from snugfit.evaluating.edit_scores import edit_scores
from snugfit.evaluating.saved_answers import SavedAnswers, default_folder
from snugfit.evaluating.scores import (
    Evaluation,
    compare,
    count_cut_off,
    count_empty,
    fast_p,
    interval,
    mean_similarity,
    pass_rates,
    tallies_of,
)
from snugfit.evaluating.summary_files import claim_summary, save_summary
from snugfit.files.python_rows import as_passing_file
from snugfit.recipe.objective_records import AGENT_TOKENS
from snugfit.recipe.resolving import Overrides, read_overrides
from snugfit.runs import RunFolder, find_loadable
from snugfit.runs.locating import base_of, check_base
from snugfit.sampling.client import Client, is_served
from snugfit.sampling.sampler import SamplingSettings
from snugfit.signals import interrupted_by
from snugfit.tasks.answer_limit import FIRST_LIMIT
from snugfit.tasks.grading import Grader, check_gradable
from snugfit.tasks.held_out import SplitChoice, in_split
from snugfit.tasks.task import HarborTask, Task
from snugfit.tasks.task_files import load_tasks, name_of
from snugfit.tasks.trust import SandboxChoice, Trust

if TYPE_CHECKING:
    from snugfit.evaluating.data_evaluation import DataEvaluation

Location = str | os.PathLike[str]
Rows = Location | Sequence[Any]


@overload
def evaluate(model: Location | None = None, *, tasks: Rows, **options: Any) -> Evaluation: ...
@overload
def evaluate(model: Location, *, data: Rows, **options: Any) -> "DataEvaluation": ...
@os_errors_explained()  # type: ignore[misc]
def evaluate(
    model: Location | None = None,
    *,
    tasks: Rows | None = None,
    data: Rows | None = None,
    samples: Location | None = None,
    against: Location | None = None,
    tools: Tools = (),
    max_turns: int | None = None,
    n: int = 1,
    temperature: float | None = None,
    top_p: float = 1.0,
    max_new_tokens: int | None = None,
    seed: int = 0,
    system: str | None = None,
    raw: bool = False,
    limit: int | None = None,
    timeout: float | None = None,
    out: Location | None = None,
    base_url: str | None = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    sandbox: SandboxChoice = "auto",
    split: SplitChoice | None = None,
    measure: str | None = None,
    overrides: Overrides = (),
) -> "Evaluation | DataEvaluation":
    """Score `model` on `tasks` or on `data`, or the file `samples` on `tasks`. The options are those of `snugfit eval`.

    `against` is a second model or file of answers to compare with, or "base" for the model that `model` was tuned from.
    `n` answers are sampled for each task. Unless a temperature is given, one answer is sampled greedily, and several at
    a temperature of 0.8. Unless `max_new_tokens` is given, an answer that is unfinished after 512 tokens gets more.
    With `tools`, each answer is an episode of up to `max_turns` turns, and `max_new_tokens` limits the whole of it.

    `data` holds given answers, pairs or source files, which are scored in one forward pass without sampling. `measure`
    then names what decides a comparison, and `overrides` are recipe keys that say how the rows are read.
    """
    if (tasks is None) == (data is None):
        raise InputError("Give either --tasks, to run the code that a model writes, or --data, to score given answers.")
    if data is not None:
        from snugfit.evaluating.data_evaluation import evaluate_data  # Grading a file of samples needs no torch.

        sampling = (
            samples,
            split,
            tools or None,
            max_turns,
            temperature,
            max_new_tokens,
            timeout,
            out,
            base_url,
            batch_size,
        )
        if any(one is not None for one in sampling) or (n, top_p, seed, raw, sandbox) != (1, 1.0, 0, False, "auto"):
            raise InputError(
                "--data samples nothing and runs no code, so it takes only --against, --measure, --set, --system, "
                "--limit and --trust-remote-code. Leave the other options out."
            )
        if model is None:
            raise InputError("Give the MODEL to score on --data.")
        settings = read_overrides(overrides or ()) | ({} if system is None else {"data.system": system})
        other = str(against) if against else None
        return evaluate_data(str(model), data, other, measure, settings, limit, trust_remote_code)
    if measure or overrides:
        raise InputError("--measure and --set are for --data. On tasks, pass@1 decides. Leave them out.")
    if (model is None) == (samples is None):
        raise InputError("Give either a MODEL to sample from, or --samples FILE with answers to score.")
    first_limit = FIRST_LIMIT if max_new_tokens is None else max_new_tokens
    prompting = Prompting(sampling_settings(first_limit, temperature, top_p, n), n, seed, system, raw)
    base_variables = None
    if against == "base" and not Path("base").exists():
        against, base_variables = _base_of(model)
    against_file = Path(against).expanduser() if against and Path(against).expanduser().is_file() else None
    models = [name for name in (model, None if against_file else against) if name is not None]
    check_options(prompting, limit, timeout, base_url, models)
    prompting, trust = replace(prompting, raises_limit=max_new_tokens is None), Trust(sandbox, trust_remote_code)
    agent = agent_with(tools, max_turns, trust, timeout)

    with as_passing_file(tasks, "tasks") as task_file:
        if not isinstance(task_file, str):
            raise InputError("`tasks` is not one set of tasks. Give a file, a Hub id, a list of dicts or a Dataset.")
        load = load_tasks_or_prompts if agent.toolbox.judges else load_tasks
        name, every_task = name_of(task_file), load(task_file)
    own_file = Path(samples).expanduser() if samples else None
    given = {file: read_answers(file, every_task) for file in (own_file, against_file) if file}
    is_tuned = any(RunFolder(Path(one).expanduser()).exists() for one in models)
    wanted = in_split(every_task, name, split, is_tuned=is_tuned)
    chosen = _answered_in_all(wanted, list(given.values()))[:limit]
    prompting = with_agent(prompting, agent, chosen if models else None, max_turns, max_new_tokens)
    check_gradable(chosen, trust)
    connect = partial(Client, system=system, batch_size=batch_size, trust_remote_code=trust_remote_code)
    clients = [
        connect(one, base_url=base_url if is_served(one) else None, chat_template_kwargs=variables)
        for one, variables in zip(models, (None, base_variables), strict=False)
    ]
    if against and not against_file:
        clients[-1].check(prompting_for(clients[-1], prompting).prompt(chosen[0]))  # Fail before any sampling.
    folder = Path(out).expanduser() if out else None
    if clients:
        # A model without a system prompt of its own gets the first model's.
        prompting = replace(prompting, system=clients[0].system)
        folder = folder or default_folder(clients[0], is_evaluated=bool(model))

    summary_file = folder / f"{name}.json" if folder and (model or out) else None
    if summary_file:
        with claim_summary(summary_file):  # A refusal must come before any sampling.
            pass

    # A run may write newer weights while these are being scored.
    source = clients[0].source if model else None
    step, weights_id = (source.step, source.weights_id) if source else (None, None)

    sides = []
    with interrupted_by([signal.SIGTERM]), Grader(timeout, trust) as grader:
        for file in [own_file, against_file] if against else [own_file]:
            if file:
                ids = {task.task_id for task in chosen}
                answers = [answer for answer in given[file] if answer.task_id in ids]
                sides.append((file, grade_all(grader, chosen, answers, len(answers), str(file))))
            else:
                assert folder
                client = clients.pop(0)
                saved = SavedAnswers(client, prompting_for(client, prompting), every_task, folder, name)
                with saved.sampling(chosen) as sampled:
                    results = grade_all(grader, chosen, sampled, len(chosen) * n, client.model)
                sides.append((saved.file, results))
                del client, saved, sampled
                if clients:  # The first model's weights must be freed before the second's are loaded.
                    gc.collect()

    file, results = sides[0]
    tallies, is_harbors = tallies_of(results), all(isinstance(task.check, HarborTask) for task in chosen)
    pass_at = pass_rates(list(tallies.values()))
    evaluation = Evaluation(
        name=name,
        model=str(model) if model else None,
        step=step,
        weights_id=weights_id,
        tasks=len(tallies),
        tasks_in_file=len(every_task),
        pass_at=pass_at,
        interval=interval(pass_at["1"], len(tallies)),
        fast_p=fast_p(results),
        isolation=f"harbor:{trust.harbor_back_end}" if is_harbors else grader.isolation,
        settings=_settings_as_json(prompting) if model else None,
        samples=str(file),
        against=compare(results, sides[1][1], str(against), str(sides[1][0])) if against else None,
        results=results,
        edit_similarity=mean_similarity(results),
        cut_off=count_cut_off(results),
        empty=count_empty(results),
        edits=edit_scores(chosen, results),
    )
    if summary_file:
        save_summary(summary_file, evaluation)
    return evaluation


def _base_of(model: Location | None) -> tuple[str, dict[str, Any] | None]:
    """Return the name of the model that `model` was tuned from, and the run's `chat_template_kwargs`, if any."""
    source = find_loadable(str(model)) if model and not is_served(model) else None
    if source and source.run:
        check_base(source.run)
        recipe = source.run.recipe()
        return base_of(source.run), None if recipe.chat_template else recipe.chat_template_kwargs
    if source and source.adapter:
        return source.base, None
    raise InputError("`--against base` needs a run folder or an adapter as MODEL. Name the other model instead.")


def sampling_settings(max_new_tokens: int, temperature: float | None, top_p: float, n: int) -> SamplingSettings:
    """Return the settings for `n` answers to each task. By default one is greedy, and several have to differ."""
    if temperature is None:
        temperature = 0.0 if n == 1 else 0.8
    return SamplingSettings(max_new_tokens, temperature, top_p)


def with_agent(
    prompting: Prompting, agent: Agent, tasks: list[Task] | None, max_turns: int | None, max_new_tokens: int | None
) -> Prompting:
    """Return `prompting` for episodes, if the agent has tools or the `tasks` need a shell.

    `tasks` is None if nothing is to be sampled. The last two arguments are the user's options, where they were given.
    """
    suited = suited_to(agent, tasks or [])
    if suited is None or tasks is None:
        if max_turns:
            raise InputError("--max-turns is for a MODEL that has --tools. Add those, or leave it out.")
        return prompting
    if prompting.raw:
        raise InputError("--raw sends the text alone, so the model could call no tool. Leave it out.")
    settings = replace(prompting.settings, max_new_tokens=max_new_tokens or AGENT_TOKENS)
    return replace(prompting, settings=settings, raises_limit=False, agent=suited)


def check_options(
    prompting: Prompting, limit: int | None, timeout: float | None, base_url: str | None, models: list[Location]
) -> None:
    """Refuse options that are out of range, that contradict each other or that would have no effect."""
    for option, value in (("-n", prompting.n), ("--limit", limit), ("--timeout", timeout)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{option} is {value}. Give a number above 0.")
    if not models and prompting != Prompting(SamplingSettings()):
        raise InputError("Options for sampling do not apply to --samples, whose answers exist already. Leave them out.")
    if prompting.n > 1 and prompting.settings.temperature == 0:
        raise InputError(f"At temperature 0 all {prompting.n} samples would be the same. Raise it, or leave out -n.")
    if prompting.raw and prompting.system:
        raise InputError("--raw sends the text alone, without a system prompt. Leave out one of --raw and --system.")
    if base_url and not any(map(is_served, models)):
        raise InputError("--base-url is for a model behind a server. Write the model as openai:NAME or ollama:NAME.")


def _answered_in_all(tasks: list[Task], files: list[list[TaskAnswer]]) -> list[Task]:
    """Return the tasks that are answered in every one of `files`, each of which is a list of a user's saved answers."""
    for answers in files:
        named = {answer.task_id for answer in answers}
        if len(kept := [task for task in tasks if task.task_id in named]) < len(tasks):
            note(f"The samples answer {len(kept)} of {len(tasks)} tasks; only those are scored.")
        tasks = kept
    if not tasks:
        raise InputError("The two files of samples have no task in common. Compare answers to the same tasks.")
    return tasks


def _settings_as_json(prompting: Prompting) -> dict[str, object]:
    """Return the sampling options as a dict, for the `settings` key of an evaluation's JSON result."""
    sampling = {key: value for key, value in asdict(prompting.settings).items() if key != "stop"}
    if prompting.raises_limit:
        sampling["max_new_tokens"] = "auto"
    if prompting.agent:
        sampling |= {"tools": [tool.rpartition(":")[2] for tool in prompting.agent.tools]}
        sampling |= {"max_turns": prompting.agent.max_turns}
    return {"n": prompting.n, **sampling, "seed": prompting.seed, "system": prompting.system, "raw": prompting.raw}


def prompting_for(client: Client, prompting: Prompting) -> Prompting:
    """Return `prompting` adapted to the client's model: its system prompt, and which kinds of prompt it supports."""
    system = prompting.system if client.system is None else client.system
    return replace(prompting, system=system).for_model(client.renderer)
