"""Name and keep the files of a model's answers, so that none is lost, and none is taken for another model's."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path

from snugfit.console import note
from snugfit.evaluating.answer_sampling import cut_answers_file, read_saved_answers, sample_answers
from snugfit.evaluating.answers import Prompting, TaskAnswer
from snugfit.files import claim_output
from snugfit.files.writing import new_file
from snugfit.runs import weights_fingerprint
from snugfit.sampling.client import Client
from snugfit.tasks.task import Task

_TEXT_FILES = {".json", ".jinja", ".model", ".py", ".txt"}


class SavedAnswers:
    """The answers of `client`'s model to a set of tasks called `name`, in a file in `folder`.

    A local model's answers are reused whenever they are asked for again. The model behind a server's name can change
    without notice, so its answers are reused only to finish a job, and each job that finishes gets a file of its own.
    """

    def __init__(self, client: Client, prompting: Prompting, tasks: Sequence[Task], folder: Path, name: str) -> None:
        self._client, self._prompting = client, prompting
        self.file = folder / f"{name}-{_key(client, prompting, tasks)}.jsonl"  # final once `sampling` has ended

    @contextmanager
    def sampling(self, tasks: Sequence[Task]) -> Iterator[Iterator[TaskAnswer]]:
        """Within this context, lock the file of answers, and give an iterator that samples answers to `tasks` lazily.

        A server's answers get their final file name only if the block ends without an error.
        """
        working = self.file.with_suffix(".partial") if self._client.url else self.file
        with claim_output(working, remedy="Or choose another --seed.", is_ours=Path.is_file):
            note(f"Sampling from {self._client.model}")
            if working.exists():
                note(f"Reusing the samples in {working}")
            with closing(sample_answers(lambda: self._client.sampler, tasks, self._prompting, working)) as answers:
                yield answers
            if self._client.url:
                self._finish(working, len(tasks) * self._prompting.n)

    def _finish(self, working: Path, asked_for: int) -> None:
        working.touch()  # It is missing if no episode could be judged.
        self.file = unused_name(self.file, like=working)
        if len(read_saved_answers(working)) > asked_for:  # A larger job was stopped, and can still be finished.
            with new_file(self.file) as partial:
                shutil.copyfile(working, partial)
            return
        if (cut := cut_answers_file(working)).exists():
            cut.replace(unused_name(cut_answers_file(self.file), like=cut))
        working.replace(self.file)


def unused_name(file: Path, like: Path) -> Path:
    """Return `file`, or else NAME-2, NAME-3 and so on: the first that is missing, or has the same lines as `like`."""
    lines = sorted(like.read_bytes().splitlines())
    names = (file.with_stem(f"{file.stem}-{number}") if number > 1 else file for number in count(1))
    return next(name for name in names if not name.exists() or sorted(name.read_bytes().splitlines()) == lines)


def default_folder(client: Client, *, is_evaluated: bool) -> Path:
    if is_evaluated and client.source and client.source.run:
        # A checkpoint gets a subfolder, since the report and the model card show eval/*.json as the final scores.
        return client.source.run.path / "eval" / (client.source.checkpoint or "")
    return Path("evals") / (re.sub(r"[^\w.-]+", "-", client.model).strip("-.")[-100:] or "model")


def _key(client: Client, prompting: Prompting, tasks: Sequence[Task]) -> str:
    """Return a hash of the model, the prompts and the sampling options."""
    prompts = [(task.task_id, prompting.prompt(task)) for task in tasks]
    causes = [_model_identity(client), asdict(prompting.settings), prompting.seed, prompts]
    if prompting.raises_limit:
        causes.append("auto")
    if prompting.agent:
        causes.append(prompting.agent.identity(tasks))
    return hashlib.sha256(json.dumps(causes, default=str).encode()).hexdigest()[:10]


def _model_identity(client: Client) -> list[object]:
    """Return values that change when the model does: the content of its folders, or its commits on the Hub."""
    if (source := client.source) is None:
        return [client.model, client.url]
    identity: list[object] = [source.quantized, source.double_quant, source.quantized_experts, source.overrides]
    identity.append(client.chat_template_kwargs or None)
    for place in dict.fromkeys((source.base, source.tokenizer, str(source.adapter or source.base))):
        identity.append(weights_fingerprint(place))
        # A summary that `--out` put among the model's files is no part of the model.
        files = sorted(file for file in Path(place).glob("*") if file.suffix in _TEXT_FILES and file.is_file())
        contents = [content for file in files if not is_summary(content := file.read_bytes())]
        identity += [hashlib.sha256(content).hexdigest() for content in contents]
    return identity


def is_summary(content: bytes) -> bool:
    return b'"pass_at": {' in content
