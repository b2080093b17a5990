"""A response is what a model sampled after one prompt, as the token ids that training uses."""

from dataclasses import dataclass, field

from snugfit.data.examples import Message
from snugfit.sampling.sampler import Generation


@dataclass(eq=False)
class Response:
    """One response that the model sampled, with its reward and feedback once it has been checked.

    With tools, `ids` holds all the model's turns and the tools' output between them.
    """

    prompt: list[int]
    ids: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)  # false for a tool's output and the template around it
    log_probs: list[float] = field(default_factory=list)  # of the sampled ids
    answer: str = ""  # the last turn
    is_cut_off: bool = False
    reward: float | None = None
    feedback: str = ""
    rewards: dict[str, float] = field(default_factory=dict)  # each of several rewards, before it is weighted
    messages: list[Message] = field(default_factory=list)  # with tools, the turns after the prompt
    forks: list["Response"] = field(default_factory=list)

    @property
    def branches(self) -> list["Response"]:
        """Return the sequences to train on, in which each sampled token follows what the model read before it.

        There are several only if the chat template rewrites earlier turns, for example to hide their reasoning.
        """
        return self.forks or [self]

    def passes(self, success_score: float) -> bool:
        return self.reward is not None and self.reward >= success_score

    def add_sampled(self, generation: Generation) -> None:
        self.ids += generation.ids
        self.sampled += [True] * len(generation.ids)
        self.log_probs += generation.logprobs

    def add_read(self, ids: list[int]) -> None:
        self.ids += ids
        self.sampled += [False] * len(ids)
