"""Have a model answer tasks as an agent, in episodes with tools. `eval`, `collect` and `eval.tasks` all do so."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from snugfit.data.examples import Message
from snugfit.errors import InputError
from snugfit.files.python_functions import as_locations
from snugfit.recipe.objective_records import AGENT_TURNS
from snugfit.recipe.value_types import as_list
from snugfit.sampling.episodes import Episode, Rules, Speaker
from snugfit.sampling.playing import Cast, stage_for
from snugfit.sampling.remote import ServerSampler
from snugfit.sampling.responses import Response
from snugfit.sampling.sampler import SamplingSettings
from snugfit.sampling.speakers import ChatSpeaker, Opening, SampleTurn, TokenSpeaker, check_tools
from snugfit.tasks.environments.environment import Scene
from snugfit.tasks.environments.toolbox import BUILT_IN, Toolbox, needs_shell
from snugfit.tasks.sandbox import Sandbox
from snugfit.tasks.task import HarborTask, Task
from snugfit.tasks.trust import Trust

if TYPE_CHECKING:
    from snugfit.data.rendering import Renderer

Tools = str | Callable[..., Any] | Sequence[str | Callable[..., Any]]
_MOST_CALLS = 32  # in one turn


class Assignment(NamedTuple):
    """One episode that is to be played."""

    task: Task
    messages: list[Message]
    seed: int


@dataclass(frozen=True)
class Agent:
    """The tools that a model is given, and the limits on their use. `timeout` is for one command."""

    tools: tuple[str, ...]
    max_turns: int
    trust: Trust
    timeout: float | None = None
    is_for_harbor: bool = False  # whether all its tasks are Harbor's

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, "--tools")

    def identity(self, tasks: Sequence[Task]) -> list[object]:
        """Return what decides the episodes on `tasks`, apart from the model, the prompts and the seeds."""
        files = [Path(tool.rpartition(":")[0]) for tool in self.tools if tool not in BUILT_IN]
        contents = [hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else str(file) for file in files]
        return [self.max_turns, self.timeout, asdict(self.trust), contents, [task.row for task in tasks]]

    def check(self, renderer: "Renderer | None") -> None:
        """Refuse a machine that cannot isolate the tools, and a local model whose calls cannot be read."""
        if self.toolbox.needs_isolation(self.is_for_harbor):
            Sandbox(self.trust).require()
        if renderer:
            check_tools(self.toolbox.schemas, _for_chats(renderer))

    def play(
        self, sampler: Any, settings: SamplingSettings, assignments: Sequence[Assignment]
    ) -> Iterator[tuple[int, Episode]]:
        """Yield each episode as it ends, with the index of its assignment. `settings` limit the whole of an episode."""
        rules, sandbox = Rules(self.toolbox, self.max_turns, _MOST_CALLS), Sandbox(self.trust)
        renderer = None if isinstance(sampler, ServerSampler) else _for_chats(sampler.renderer)
        casts, longest = [], 0
        for task, messages, seed in assignments:
            opening = Opening(messages, self.toolbox.schemas, settings.max_new_tokens, seed.__add__)
            if renderer:
                prompt = renderer.prompt_ids(messages, opening.tools)
                if sampler.length:
                    opening = replace(opening, limit=min(opening.limit, sampler.length - len(prompt)))
                longest = max(longest, len(prompt) + opening.limit)
                speaker = partial(_token_speaker, renderer, opening, prompt)
            else:
                speaker = partial(_chat_speaker, sampler, settings, opening)
            casts.append(Cast(Episode(rules, Scene(task.row, task, task.files, sandbox, self.timeout)), speaker))
        with closing(sandbox), closing(stage_for(sampler, settings, casts, longest).play()) as ended:
            for index in ended:
                yield index, casts[index].episode


def agent_with(tools: Tools, max_turns: int | None, trust: Trust, timeout: float | None) -> Agent:
    """Return the agent that the options `--tools` and `--max-turns` describe. It may have no tools yet."""
    if max_turns is not None and max_turns < 1:
        raise InputError(f"--max-turns is {max_turns}. Give 1 or more.")
    given = as_list(as_locations(tools or []))
    names = [name.strip() for one in given for name in str(one).split(",") if name.strip()]
    for name in names:
        if name not in BUILT_IN and ":" not in name:
            raise InputError(f"--tools has {name!r}. Give `bash`, `python`, or your function or class as file.py:name.")
    located = [name if name in BUILT_IN else str(Path(name).expanduser().absolute()) for name in names]
    return Agent(tuple(dict.fromkeys(located)), max_turns or AGENT_TURNS, trust, timeout)


def suited_to(agent: Agent, tasks: Sequence[Task]) -> Agent | None:
    """Return `agent` with a shell if the tasks need one, or None if it then has no tools."""
    if any(map(needs_shell, tasks)) and "bash" not in agent.tools:
        agent = replace(agent, tools=(*agent.tools, "bash"))
    if agent.tools and (gap := next((task for task in tasks if task.suffix is not None), None)):
        raise InputError(f"The task {gap.task_id} is a gap to fill, in which no tool can be called. Leave out --tools.")
    is_for_harbor = all(isinstance(task.check, HarborTask) for task in tasks)
    return replace(agent, is_for_harbor=is_for_harbor) if agent.tools else None


def _for_chats(renderer: "Renderer") -> "Renderer":
    return renderer if renderer.has_chat_template else renderer.with_fallbacks()


def _token_speaker(renderer: "Renderer", opening: Opening, prompt: list[int], sample: SampleTurn) -> Speaker:
    return TokenSpeaker(sample, renderer, opening, Response(prompt))


def _chat_speaker(server: ServerSampler, settings: SamplingSettings, opening: Opening, _: SampleTurn) -> Speaker:
    return ChatSpeaker(server, settings, opening)
