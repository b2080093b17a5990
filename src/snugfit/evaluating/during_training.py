"""Score the model on the recipe's `eval.tasks` while it is being trained."""

from contextlib import closing
from functools import lru_cache
from pathlib import Path

from snugfit.data.rendering import Renderer
from snugfit.errors import InputError
from snugfit.evaluating.agents import Agent
from snugfit.evaluating.answer_sampling import cut_answers_file, sample_answers
from snugfit.evaluating.answers import Prompting, grade_all
from snugfit.evaluating.evaluation import with_agent
from snugfit.evaluating.scores import pass_rates, tallies_of
from snugfit.recipe import Recipe
from snugfit.recipe.objective_records import AGENT_TURNS
from snugfit.recipe.schema import Eval
from snugfit.sampling.sampler import BatchSampler, Prompt, SamplingSettings
from snugfit.tasks.answer_limit import FIRST_LIMIT
from snugfit.tasks.environments.toolbox import Toolbox, needs_shell
from snugfit.tasks.formats.harbor import task_folders
from snugfit.tasks.grading import Grader, check_gradable
from snugfit.tasks.held_out import for_scoring
from snugfit.tasks.sandbox import Sandbox
from snugfit.tasks.task import Task
from snugfit.tasks.task_files import load_tasks, name_of
from snugfit.tasks.trust import NO_TRUST, Trust


def check_can_grade(recipe: Recipe) -> None:
    """Refuse a run whose generated code cannot be isolated here, or whose `eval.tasks` cannot be graded."""
    trust, toolbox = Trust.of(recipe), Toolbox(recipe.objective.tools)
    sources = [recipe.data.train] if isinstance(recipe.data.train, str) else recipe.data.train or []
    is_for_harbor = recipe.objective.has_shell and all(task_folders(Path(source)) for source in sources)
    is_graded_here = recipe.objective.rows_are_tasks and not (toolbox.judges or is_for_harbor)
    if is_graded_here or toolbox.needs_isolation(is_for_harbor):
        Sandbox(trust).require()
    check_tasks(recipe.eval, trust)


def check_tasks(settings: Eval, trust: Trust = NO_TRUST) -> None:
    """Load the task files now, so that a bad one fails before training, and a later edit cannot stop the run."""
    _tasks_by_name.cache_clear()
    for tasks in _tasks_by_name(settings).values():
        check_gradable(tasks, trust)


def score_model(
    sampler: BatchSampler, renderer: Renderer, recipe: Recipe, samples_folder: Path, step: int
) -> dict[str, float]:
    """Score the model on each task file in the recipe's `eval.tasks`, and return pass@1 by the file's name.

    Each task gets one greedy answer. The answers are saved in `samples_folder`, as NAME-step-N.jsonl.
    """
    passing = {}
    for name, tasks in _tasks_by_name(recipe.eval).items():
        samples_folder.mkdir(parents=True, exist_ok=True)
        file = samples_folder / f"{name}-step-{step}.jsonl"
        for stale in (file, cut_answers_file(file)):  # An earlier attempt at this step may have had other weights.
            stale.unlink(missing_ok=True)
        answers = sample_answers(lambda: sampler, tasks, _prompting(renderer, recipe, tasks), file)
        with Grader(trust=Trust.of(recipe)) as grader, closing(answers):
            results = grade_all(grader, tasks, answers, len(tasks))
        # When nothing could be graded there is a warning and no score, which is no reason to end the training.
        if any(result.status != "grader_error" for result in results):
            passing[name] = pass_rates(list(tallies_of(results).values()))["1"]
    return passing


def task_prompts(renderer: Renderer, recipe: Recipe) -> list[Prompt]:
    prompts: list[Prompt] = []
    for tasks in _tasks_by_name(recipe.eval).values():
        prompts += map(_prompting(renderer, recipe, tasks).prompt, tasks)
    return prompts


def _prompting(renderer: Renderer, recipe: Recipe, tasks: list[Task]) -> Prompting:
    """Return how `tasks` are asked. If they need a shell, the model works as it does in the run's own episodes."""
    objective, limit = recipe.objective, None if recipe.eval.max_new_tokens == "auto" else recipe.eval.max_new_tokens
    prompting = Prompting(SamplingSettings(limit or FIRST_LIMIT), system=recipe.data.system, raises_limit=not limit)
    agent = Agent((), AGENT_TURNS, Trust.of(recipe))
    if objective.has_shell and any(map(needs_shell, tasks)):
        agent = Agent(objective.tools, objective.max_turns, agent.trust, objective.function_timeout)
        limit = limit or objective.max_new_tokens
    return with_agent(prompting, agent, tasks, None, limit).for_model(renderer)


@lru_cache(maxsize=1)
def _tasks_by_name(settings: Eval) -> dict[str, list[Task]]:
    loaded: dict[str, list[Task]] = {}
    for source in settings.tasks:
        if (name := name_of(source)) in loaded:
            raise InputError(f"Two files in `eval.tasks` are named {name}, so their scores would mix. Rename one.")
        loaded[name] = for_scoring(load_tasks(source))[: settings.limit]
    return loaded
