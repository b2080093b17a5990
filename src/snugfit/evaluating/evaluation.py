"""`evaluate` samples a model's answers, runs them against the tests, scores them and compares two models."""

import gc
import hashlib
import json
import math
import os
import re
import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from snugfit.console import note
from snugfit.errors import InputError, os_errors_explained
from snugfit.evaluating.answers import Prompting, TaskAnswer, grade_all, read_answers, sample_answers
from snugfit.evaluating.scores import Evaluation, compare, fast_p, interval, mean_similarity, pass_rates, tallies_of
from snugfit.files import write_json
from snugfit.files.python_rows import as_files
from snugfit.runs import find_loadable, read_json_object
from snugfit.runs.locating import check_base
from snugfit.sampling.client import Client, is_served
from snugfit.sampling.sampler import SamplingSettings
from snugfit.signals import interrupted_by
from snugfit.tasks.grading import Grader, check_gradable
from snugfit.tasks.task import Task
from snugfit.tasks.task_files import load_tasks, name_of
from snugfit.tasks.trust import SandboxChoice, Trust

Location = str | os.PathLike[str]
_MODEL_FILES = {".safetensors", ".bin", ".json", ".jinja", ".model", ".py"}


@os_errors_explained()
def evaluate(
    model: Location | None = None,
    *,
    tasks: Location | Sequence[dict[str, Any]],
    samples: Location | None = None,
    against: Location | None = None,
    n: int = 1,
    temperature: float | None = None,
    top_p: float = 1.0,
    max_new_tokens: int = 512,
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
) -> Evaluation:
    """Score `model`, or the answers in the file `samples`, on `tasks`. The options are those of `snugfit eval`.

    `against` is a second model or file of answers to compare with, or "base" for the model that `model` was tuned from.
    `n` answers are sampled for each task. Unless a temperature is given, one answer is sampled greedily, and several at
    a temperature of 0.8.
    """
    if (model is None) == (samples is None):
        raise InputError("Give either a MODEL to sample from, or --samples FILE with answers to score.")
    settings = SamplingSettings(max_new_tokens, (0.0 if n == 1 else 0.8) if temperature is None else temperature, top_p)
    prompting = Prompting(settings, n, seed, system, raw)
    kwargs = None
    if against == "base" and not Path("base").exists():
        against, kwargs = _base_of(model)
    against_file = Path(against).expanduser() if against and Path(against).expanduser().is_file() else None
    models = [name for name in (model, None if against_file else against) if name is not None]
    check_options(prompting, limit, timeout, base_url, models)

    if not isinstance(task_file := as_files(tasks, "tasks"), str):
        raise InputError("`tasks` is not one set of tasks. Give a file, a Hub id, a list of dicts or a Dataset.")
    name, every_task = name_of(task_file), load_tasks(task_file)
    own_file = Path(samples).expanduser() if samples else None
    given = {file: read_answers(file, every_task) for file in (own_file, against_file) if file}
    chosen = _answered_in_all(every_task, list(given.values()))[:limit]
    trust = Trust(sandbox, trust_remote_code)
    check_gradable(chosen, trust)
    connect = partial(Client, system=system, batch_size=batch_size, trust_remote_code=trust_remote_code)
    clients = [
        connect(one, base_url=base_url if is_served(one) else None, chat_template_kwargs=kwargs if is_second else None)
        for is_second, one in enumerate(models)
    ]
    if against and not against_file:
        clients[-1].check(prompting_for(clients[-1], prompting).prompt(chosen[0]))  # Fail before any sampling.
    folder = Path(out).expanduser() if out else None
    if clients:
        # A model without a system prompt of its own gets the first model's.
        prompting = replace(prompting, system=clients[0].system)
        folder = folder or default_folder(clients[0], is_evaluated=bool(model))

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
                own = prompting_for(client, prompting)
                file = folder / f"{name}-{cache_key(client, own, every_task)}.jsonl"
                note(f"Sampling from {client.model}")
                sampled = cached_answers(client, own, chosen, file)
                sides.append((file, grade_all(grader, chosen, sampled, len(chosen) * n, client.model)))
                del client, sampled
                if clients:  # The first model's weights must be freed before the second's are loaded.
                    gc.collect()

    file, results = sides[0]
    tallies = tallies_of(results)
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
        isolation=grader.isolation,
        settings=_settings_as_json(prompting) if model else None,
        samples=str(file),
        against=compare(results, sides[1][1], str(against), str(sides[1][0])) if against else None,
        results=results,
        edit_similarity=mean_similarity(results),
    )
    if folder and (model or out):
        _save_summary(folder / f"{name}.json", evaluation)
    return evaluation


def _base_of(model: Location | None) -> tuple[str, dict[str, Any] | None]:
    """Return the name of the model that `model` was tuned from, and the run's `chat_template_kwargs`, if any."""
    source = find_loadable(str(model)) if model and not is_served(model) else None
    if source and source.run:
        check_base(source.run)
        recipe = source.run.recipe()
        return recipe.model, None if recipe.chat_template else recipe.chat_template_kwargs
    if source and source.adapter:
        return source.base, None
    raise InputError("`--against base` needs a run folder or an adapter as MODEL. Name the other model instead.")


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


def default_folder(client: Client, *, is_evaluated: bool) -> Path:
    if is_evaluated and client.source and client.source.run:
        # A checkpoint gets a subfolder, since the report and the model card show eval/*.json as the final scores.
        return client.source.run.path / "eval" / (client.source.checkpoint or "")
    return Path("evals") / (re.sub(r"[^\w.-]+", "-", client.model).strip("-.")[-100:] or "model")


def _settings_as_json(prompting: Prompting) -> dict[str, object]:
    """Return the sampling options as a dict, for the `settings` key of an evaluation's JSON result."""
    sampling = {key: value for key, value in asdict(prompting.settings).items() if key != "stop"}
    return {"n": prompting.n, **sampling, "seed": prompting.seed, "system": prompting.system, "raw": prompting.raw}


def _save_summary(file: Path, evaluation: Evaluation) -> None:
    """Write the evaluation to `file` as JSON, without losing an earlier comparison with another model.

    If only the old file has a comparison, and the answers and verdicts are unchanged, the comparison is copied into the
    new file. If they have changed, the old file is moved to the folder compared/.
    """
    # A task file such as tasks.json may have the same name as the summary.
    if file.exists() and b'"pass_at"' not in file.read_bytes():
        raise InputError(f"{file} exists and is not a summary, so it is left alone. Choose another --out.")
    file.parent.mkdir(parents=True, exist_ok=True)
    summary, earlier = evaluation.as_json(), {}
    with suppress(InputError):  # The file is missing or damaged.
        earlier = read_json_object(file)
    if earlier.get("against") and not evaluation.against:
        if _outcomes(earlier) == _outcomes(summary):
            summary["against"] = earlier["against"]
        else:
            kept = file.parent / "compared" / file.name
            kept.parent.mkdir(exist_ok=True)
            file.replace(kept)
            note(f"The earlier summary compares other answers, and is kept as {kept}")
    write_json(file, summary)


def _outcomes(summary: dict[str, Any]) -> list[object]:
    """Return the name of the answers' file and each answer's status, from an evaluation's JSON result.

    A saved comparison with another model is still valid if these have not changed.
    """
    verdicts = [(result.get("task_id"), result.get("status")) for result in summary.get("results", [])]
    return [Path(summary.get("samples", "")).name, verdicts]


def prompting_for(client: Client, prompting: Prompting) -> Prompting:
    """Return `prompting` adapted to the client's model: its system prompt, and which kinds of prompt it supports."""
    system = prompting.system if client.system is None else client.system
    if (renderer := client.renderer) is None:
        return replace(prompting, system=system)
    return replace(
        prompting, system=system, has_chat_template=renderer.has_chat_template, can_infill=renderer.can_infill
    )


def cache_key(client: Client, prompting: Prompting, tasks: Sequence[Task]) -> str:
    """Return a hash of the model, prompts and sampling options, for naming the file that caches the model's answers."""
    prompts = [(task.task_id, prompting.prompt(task)) for task in tasks]
    causes = [_model_fingerprint(client), asdict(prompting.settings), prompting.seed, prompts]
    return hashlib.sha256(json.dumps(causes, default=str).encode()).hexdigest()[:10]


def cached_answers(client: Client, prompting: Prompting, tasks: Sequence[Task], file: Path) -> Iterator[TaskAnswer]:
    """Yield the model's answers to `tasks`. Those that are saved in `file` are reused, and new ones are saved there."""
    # The model behind a server's name can change without notice, so its answers are reused only to finish a run.
    working = file.with_suffix(".partial") if client.url else file
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(file.with_name(f".{file.stem}.lock"), timeout=0):
            if working.exists():
                note(f"Reusing the samples in {working}")
            yield from sample_answers(lambda: client.sampler, tasks, prompting, working)
            working.replace(file)
    except Timeout:
        raise InputError(f"Another evaluation is writing {file}. Wait for it to finish.") from None


def _model_fingerprint(client: Client) -> list[object]:
    """Return values that change whenever the model does, without reading its weights."""
    if (source := client.source) is None:
        return [client.model, client.url]
    identity: list[object] = [source.quantized, source.double_quant, source.overrides]
    if client.chat_template_kwargs:
        identity.append(client.chat_template_kwargs)
    for place in (source.base, source.tokenizer, str(source.adapter or source.base)):
        if Path(place).is_dir():
            files = sorted(file for file in Path(place).iterdir() if file.suffix in _MODEL_FILES)
            identity += [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        else:
            identity.append(place)
    return identity
