"""`collect` samples a model on tasks, and writes the answers that pass as chat rows to train on."""

import json
import re
import signal
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.console import ProgressNotes, note, warn
from snugfit.data.examples import Message
from snugfit.data.reasoning import split_reasoning
from snugfit.errors import InputError, SnugfitError, os_errors_explained
from snugfit.evaluating.agents import Tools, agent_with
from snugfit.evaluating.answers import Prompting, TaskAnswer, grade_all, read_answers
from snugfit.evaluating.bare_prompts import load_tasks_or_prompts
from snugfit.evaluating.evaluation import check_options, prompting_for, sampling_settings, with_agent
from snugfit.evaluating.saved_answers import SavedAnswers, default_folder
from snugfit.files import claim_output
from snugfit.files.writing import new_file
from snugfit.sampling.client import Client
from snugfit.sampling.sampler import SamplingSettings, with_system
from snugfit.signals import interrupted_by
from snugfit.tasks.environments.toolbox import needs_shell
from snugfit.tasks.grading import Grader, check_gradable
from snugfit.tasks.held_out import for_training
from snugfit.tasks.task import Task
from snugfit.tasks.task_files import name_of, task_rows, tasks_in
from snugfit.tasks.trust import SandboxChoice, Trust

_MAX_NEW_TOKENS = 4096  # Reasoning is long.
_Row = dict[str, Any]


@dataclass(frozen=True)
class Collected:
    """The result of `collect`. Its fields are those of `collect --json`."""

    rows: int
    answers: int
    tasks: int
    tasks_with_rows: int
    dropped: dict[str, int]  # the other answers, counted by the reason
    out: str
    samples: str  # the file that has every answer
    earlier_rows: int = 0  # the other rows of `out`, which earlier commands wrote


@os_errors_explained()
def collect(
    model: str | None = None,
    *,
    tasks: str,
    out: str,
    samples: str | None = None,
    tools: Tools = (),
    max_turns: int | None = None,
    n: int = 1,
    keep_all: bool = False,
    temperature: float | None = None,
    top_p: float = 1.0,
    max_new_tokens: int | None = None,
    seed: int = 0,
    system: str | None = None,
    limit: int | None = None,
    timeout: float | None = None,
    base_url: str | None = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    sandbox: SandboxChoice = "auto",
) -> Collected:
    """Add the answers to `tasks` that pass their checks to the file `out`, as chat rows to train on.

    The answers are sampled from `model`, or read from the file `samples`. The options are those of `snugfit collect`.
    """
    if (model is None) == (samples is None):
        raise InputError("Give either a MODEL to sample from, or --samples FILE with answers to choose from.")
    usual_limit = _MAX_NEW_TOKENS if model else SamplingSettings.max_new_tokens
    tokens = usual_limit if max_new_tokens is None else max_new_tokens
    prompting = Prompting(sampling_settings(tokens, temperature, top_p, n), n, seed, system if model else None)
    check_options(prompting, limit, timeout, base_url, [model] if model else [])
    destination = Path(out).expanduser()
    if destination.is_symlink():  # The rows go into the file that it points to, and the link stays.
        destination = destination.resolve()
    _check_destination(destination, inputs=[tasks, samples])
    trust = Trust(sandbox, trust_remote_code)
    agent = agent_with(tools, max_turns, trust, timeout)
    with interrupted_by([signal.SIGTERM]), ExitStack() as held:
        held.enter_context(claim_output(destination, remedy="Choose another --out.", is_ours=_holds_collected_rows))
        every_task = _read_tasks(tasks, keep_all or agent.toolbox.judges)
        chosen = for_training(every_task, tasks)[:limit]
        prompting = with_agent(prompting, agent, chosen, max_turns, max_new_tokens)
        if not keep_all:
            check_gradable(chosen, trust)
        elif timeout is not None and not (model and prompting.agent):
            raise InputError(
                "--keep-all runs no tests and no tool is called, so --timeout has no effect. Leave it out."
            )

        source: Iterable[TaskAnswer]
        saved = None
        if model:
            client = Client(
                model, base_url=base_url, system=system, batch_size=batch_size, trust_remote_code=trust_remote_code
            )
            prompting, folder = prompting_for(client, prompting), default_folder(client, is_evaluated=True)
            saved = SavedAnswers(client, prompting, every_task, folder, name_of(tasks))
            source, total, system = held.enter_context(saved.sampling(chosen)), n * len(chosen), prompting.system
        else:
            ids = {task.task_id for task in chosen}
            given = read_answers(Path(str(samples)).expanduser(), every_task)
            source = [answer for answer in given if answer.task_id in ids]
            total = len(source)
        verdicts = _without_grading(source, total) if keep_all else _graded(source, total, chosen, timeout, trust)

        dropped: Counter[str] = Counter()
        rows, wrong = _rows(chosen, verdicts, prompting, system, dropped)
        earlier_rows = _add_rows(destination, rows, wrong)
    file = saved.file if saved else Path(str(samples)).expanduser()
    result = {"answers": total, "tasks": len(chosen), "tasks_with_rows": len({row["task_id"] for row in rows})}
    if not rows:
        reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.most_common())
        raise SnugfitError(
            f"None of the {total} answers can be kept ({reasons}), so {out} gets no new row. They are in {file}. "
            "Raise -n or --max-new-tokens, or sample a stronger model.",
            result | {"rows": 0, "dropped": dict(dropped)},
        )
    return Collected(
        len(rows), **result, dropped=dict(dropped), out=str(destination), samples=str(file), earlier_rows=earlier_rows
    )


def _check_destination(out: Path, inputs: Sequence[str | None]) -> None:
    """Raise an `InputError` unless `out` names a JSONL file that is not one of the command's `inputs`."""
    if out.is_dir() or out.suffix != ".jsonl":
        raise InputError(f"{out} is not the name of a JSONL file. Give --out one such as rows.jsonl.")
    if out.resolve() in [Path(name).expanduser().resolve() for name in inputs if name]:
        raise InputError(f"{out} is also an input, so it is left alone. Choose another --out.")


def _holds_collected_rows(out: Path) -> bool:
    with out.open("rb") as file:
        return bool(re.match(rb'{"task_id": ".*?", "sample": \d+, "messages": ', file.readline(2**16)))


def _add_rows(out: Path, rows: list[_Row], wrong: list[_Row]) -> int:
    """Append to the file `out` those of `rows` that it lacks, and return how many of its rows are not among `rows`.

    Its existing lines are kept, except those in `wrong`, which are answers that have just failed their tests.
    """
    lines = [(_chat_in(line), line) for line in out.read_bytes().splitlines()] if out.exists() else []
    passing = {_chat_in(line := json.dumps(row).encode()): line for row in rows}
    failing = {_chat_in(json.dumps(row).encode()) for row in wrong} - passing.keys()
    kept = [(chat, line) for chat, line in lines if chat not in failing]
    if len(kept) < len(lines):
        note(f"{len(lines) - len(kept)} rows of {out} hold answers that now fail their tests, and are removed.")
    known = {chat for chat, _ in kept}
    content = [line for _, line in kept] + [line for chat, line in passing.items() if chat not in known]
    if content != [line for _, line in lines]:
        with new_file(out) as partial:
            partial.write_bytes(b"".join(line + b"\n" for line in content))
    return sum(chat not in passing for chat, line in kept if line.strip())


def _chat_in(line: bytes) -> bytes:
    """Return the key by which duplicate lines of collected rows are found: the line's task and its messages."""
    with suppress(ValueError, LookupError, TypeError):
        row = json.loads(line)
        return json.dumps([row["task_id"], row["messages"]], sort_keys=True).encode()
    return line


def _read_tasks(source: str, takes_prompts: bool) -> list[Task]:
    if takes_prompts:
        tasks = load_tasks_or_prompts(source, "train")
    else:
        rows = task_rows(source, "train")  # A file that cannot be read gets no advice about prompts.
        try:
            tasks = tasks_in(rows)
        except InputError as error:
            raise InputError(f"{error} To sample prompts that have no tests, add --keep-all.") from None
    if gap := next((task for task in tasks if task.suffix is not None), None):
        raise InputError(
            f"The task {gap.task_id} is a gap to fill, which a chat row cannot hold. Leave such tasks out; to teach "
            "infilling, train on the source tree with data.fim."
        )
    return tasks


def _graded(
    answers: Iterable[TaskAnswer], total: int, tasks: Sequence[Task], timeout: float | None, trust: Trust
) -> list[tuple[TaskAnswer, str]]:
    """Grade the answers as they arrive, and pair each with its verdict's status, such as "passed" or "failed"."""
    seen: dict[tuple[str, int], TaskAnswer] = {}
    with Grader(timeout, trust) as grader:
        results = grade_all(grader, tasks, (seen.setdefault(one.key, one) for one in answers), total)
    return [(seen[result.task_id, result.sample], result.status) for result in results]


def _without_grading(answers: Iterable[TaskAnswer], total: int) -> list[tuple[TaskAnswer, str]]:
    progress, kept = ProgressNotes(), []
    for answer in answers:
        kept.append((answer, "error" if answer.finish_reason == "environment" else "passed"))
        progress.update(f"sampled {len(kept)} of {total} answers")
    return kept


def _rows(
    tasks: Sequence[Task],
    verdicts: list[tuple[TaskAnswer, str]],
    prompting: Prompting,
    system: str | None,
    dropped: Counter[str],
) -> tuple[list[_Row], list[_Row]]:
    """Turn the answers that passed into chat rows to train on, in the order of the tasks.

    `verdicts` pairs each answer with its status. Answers that failed, were cut off, are empty or are duplicates are
    counted in `dropped`, by reason. The second list has the rows of those that gave a wrong result.
    """
    places, seen = {task.task_id: place for place, task in enumerate(tasks)}, set()
    rows, wrong = [], []
    for answer, status in sorted(verdicts, key=lambda pair: (places[pair[0].task_id], pair[0].sample)):
        task = tasks[places[answer.task_id]]
        turns = answer.messages or [_turn_of(answer, task, prompting)]
        row = {
            "task_id": task.task_id,
            "sample": answer.sample,
            "messages": [*with_system(task.messages, system), *turns],
        }
        if prompting.agent:
            row["tools"] = prompting.agent.toolbox.schemas
        key = task.task_id, json.dumps(turns)
        if answer.finish_reason == "refused":
            dropped["refused"] += 1
        elif answer.finish_reason in ("length", "turns"):  # Training would end the answer where the model did not.
            dropped["cut_off"] += 1
        elif status != "passed":
            dropped[status] += 1
            if status == "failed":
                wrong.append(row)
        elif len(turns) == 1 and not turns[0]["content"].strip():
            dropped["empty"] += 1
        elif key in seen:
            dropped["repeated"] += 1
        else:
            seen.add(key)
            rows.append(row)
    if dropped["cut_off"]:
        options = "--max-new-tokens or --max-turns" if prompting.agent else "--max-new-tokens"
        warn(f"{dropped['cut_off']} answers were cut off, and are not kept. Raise {options} to get them whole.")
    return rows, wrong


def _turn_of(answer: TaskAnswer, task: Task, prompting: Prompting) -> Message:
    """Return an answer that is not an episode as the assistant's turn of a chat."""
    if needs_shell(task):
        raise InputError(
            f"The answer to {task.task_id} has no `messages`, so it does not show how to work in the shell. Give a "
            "MODEL, or the samples that `snugfit eval` saved."
        )
    reasoning, content = split_reasoning(answer.completion, is_open=True) or ("", answer.completion)
    if prompting.continues(task):  # The model went on from the unfinished code, so it wrote only the end.
        content = f"```{task.language}\n{task.prompt}{content.rstrip()}\n```"
    turn = {"role": "assistant", "content": content}
    if reasoning := "\n\n".join(filter(None, [answer.reasoning.strip("\n"), reasoning])):
        turn["reasoning_content"] = reasoning
    return turn
