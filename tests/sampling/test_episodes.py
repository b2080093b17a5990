"""Episodes with a local model: their cache, their order, and the forks that a chat template causes."""

import random
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import trl
from sampled_models import adapted, count_tokens
from tiny import VOCABULARY, tiny_tokenizer

from snugfit.data.rendering import Renderer
from snugfit.data.tokenizing import Piece
from snugfit.files.python_functions import as_locations
from snugfit.sampling import episodes
from snugfit.sampling.episodes import Episode, Rules
from snugfit.sampling.local import LocalSampler
from snugfit.sampling.playing import Cast, stage_for
from snugfit.sampling.responses import Response
from snugfit.sampling.sampler import Generation, SamplingSettings
from snugfit.sampling.speakers import Opening, TokenSpeaker
from snugfit.sampling.tool_calls import Call, Turn
from snugfit.tasks.environments.environment import Scene
from snugfit.tasks.environments.toolbox import Toolbox
from snugfit.tasks.sandbox import Sandbox

SCENE = Scene({}, None, {}, Sandbox())
TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def rules_for(work, turns):
    def run(episode: int) -> str:
        """Run something.

        Args:
            episode: Who asks.
        """
        work(episode)
        return "It ran."

    return Rules(Toolbox(as_locations([run])), turns, 1)


class AlwaysCalling:
    """Takes whatever a random model samples for a call."""

    def __init__(self, number, response, sample):
        self.number, self.response, self.sample = number, response, sample

    def speak(self):
        context = self.response.prompt + self.response.ids
        self.response.add_sampled(self.sample(context, 1000 * self.number + len(context), 12))
        return Turn("", "", calls=[Call("run", {"episode": self.number})])

    def hear(self, messages, results):
        self.response.add_read([5, 6, 7])
        return True


def play(model, work=lambda _: None, count=7, seats=4, turns=5, while_waiting=lambda: None):
    sampler = LocalSampler(model, Renderer(tiny_tokenizer(), model_ends=range(0, VOCABULARY, 6)), batch_size=seats)
    responses, rules = [Response(list(range(10 + row, 19 + row))) for row in range(count)], rules_for(work, turns)
    casts = [Cast(Episode(rules, SCENE), partial(AlwaysCalling, *one)) for one in enumerate(responses)]
    ended = list(stage_for(sampler, SamplingSettings(12, 1.0), casts, 100, while_waiting).play())
    assert sorted(ended) == list(range(count)) and {cast.episode.turns for cast in casts} == {turns}
    return responses


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize("keeps_order", [True, False])
def test_each_token_of_an_episode_is_computed_once_and_has_the_models_own_probability(family, keeps_order, monkeypatch):
    model, draw = adapted(family), random.Random(0)
    monkeypatch.setattr(episodes, "_USUAL_SECONDS_OF_A_STEP", 60 if keeps_order else 0)
    play(model, count=1, turns=1)  # The decoder's first use compares it with the plain model.
    counts = count_tokens(model)
    responses = play(model, lambda _: time.sleep(draw.random() / 50))
    assert sum(counts) == sum(len(one.prompt) + len(one.ids) - 1 for one in responses)
    assert len({len(one.ids) for one in responses}) > 3
    for one in responses:
        ids = torch.tensor(one.prompt + one.ids)
        with torch.no_grad():
            plain = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[len(one.prompt) - 1 :, 0]
        assert one.log_probs == pytest.approx(plain[one.sampled].tolist(), abs=1e-3)


def test_the_batches_do_not_depend_on_which_command_finishes_first(monkeypatch):
    model, runs = adapted(), []
    monkeypatch.setattr(episodes, "_USUAL_SECONDS_OF_A_STEP", 60)  # A busy machine must not make a command slow.
    play(model, count=1, turns=1)
    counts = count_tokens(model)
    for delay in (
        lambda _: None,
        lambda episode: time.sleep(episode % 3 / 50),
        lambda episode: time.sleep(0.03 / (1 + episode)),
    ):
        counts.clear()
        runs.append(([one.log_probs for one in play(model, delay)], list(counts)))
    assert runs[0] == runs[1] == runs[2]


def test_the_other_episodes_go_on_while_a_slow_command_runs():
    last_has_called, seen = threading.Event(), []

    def work(episode):
        if episode == 0:
            seen.append(last_has_called.wait(60))
        elif episode == 6:
            last_has_called.set()

    play(adapted(), work, seats=2, turns=2)
    assert seen == [True]


def test_an_interruption_does_not_wait_for_a_command():
    release, has_begun = threading.Event(), threading.Event()

    def interrupt():
        if has_begun.is_set():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        play(adapted(), lambda _: (has_begun.set(), release.wait(60)), while_waiting=interrupt)
    release.set()


HIDING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1].lstrip() if not loop.last else m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN3 = (TEMPLATES / "qwen3.jinja").read_text()
THOUGHT = "<think>\nLet me look.\n</think>\n\n"


@pytest.mark.parametrize(
    ("template", "thought", "branches"),
    [
        ((TEMPLATES / "qwen2_5.jinja").read_text(), "", 1),
        (QWEN3, THOUGHT, 1),
        ("{% set enable_thinking = false %}" + QWEN3, "", 3),
        (HIDING, THOUGHT, 3),
    ],
    ids=["plain", "keeps reasoning", "drops empty reasoning", "hides reasoning"],
)
def test_each_turn_is_sampled_and_trained_after_the_prompt_that_a_server_would_write(template, thought, branches):
    renderer = Renderer(tiny_tokenizer(template)).with_fallbacks()
    rules, question = rules_for(lambda _: None, 9), [{"role": "user", "content": "Run it twice."}]
    schemas, call = rules.toolbox.schemas, '<tool_call>\n{"name": "run", "arguments": {"episode": 1}}\n</tool_call>'
    texts, contexts = [thought + call, thought + call, thought + "Done."], []

    def sample(context, seed, limit):
        ids = [*renderer.codec.join([Piece(texts[len(contexts)], after="")]), renderer.stop_ids[0]]
        contexts.append(context)
        return Generation("", "stop", 0, 0, 0, ids, [-1.0] * len(ids))

    episode, response = Episode(rules, SCENE), Response(renderer.prompt_ids(question, schemas))
    episode.play(TokenSpeaker(sample, renderer, Opening(question, schemas, 2000, int), response))

    assert [message["role"] for message in episode.messages] == ["assistant", "tool"] * 2 + ["assistant"]
    for turn, context in enumerate(contexts):
        chat = question + episode.messages[: 2 * turn]
        served = renderer.tokenizer.apply_chat_template(chat, tools=schemas, tokenize=False, add_generation_prompt=True)
        assert renderer.codec.decode(context) == served
    before_turns = [
        branch.prompt + branch.ids[:at]
        for branch in response.branches
        for at, is_sampled in enumerate(branch.sampled)
        if is_sampled and not (at and branch.sampled[at - 1])
    ]
    assert before_turns == contexts and len(response.branches) == branches
    assert sum(len(branch.log_probs) for branch in response.branches) == len(response.log_probs)
