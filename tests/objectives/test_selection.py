"""Choosing prompts by their rewards. A made-up model passes each prompt with a known chance."""

import json
import random
import statistics
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import runs
import torch
from oracle import make_learner
from runs import flat, job, steps, train, weights
from servers import stand_in
from sweeps import slow

import snugfit
from snugfit.objectives.objective import objective_class
from snugfit.sampling.responses import Response
from snugfit.step.batches import Batches
from snugfit.step.selection import History, selection_for

MIXED = [0.0] * 40 + [1.0] * 30 + [0.5] * 30  # Its mean is 0.45.
unplanned = pytest.mark.usefixtures("unplanned")


class Coins:
    """Stands in for `Rollouts`. Each response has one token, and passes with the chance of its row."""

    context = 99

    def __init__(self, chances, feedback=""):
        self.chances, self.feedback, self.calls, self._random = chances, feedback, [], random.Random(0)
        self.renderer = SimpleNamespace(codec=SimpleNamespace(decode=str), with_hint=lambda prompt, _: prompt)

    def graded(self, _split, rows, first_number=0, sizes=None):
        sizes = sizes or [8] * len(rows)
        self.calls.append(
            SimpleNamespace(rows=rows, sizes=sizes, numbers=range(first_number, first_number + len(rows)))
        )
        return [[self._response(row) for _ in range(size)] for row, size in zip(rows, sizes, strict=True)]

    def _response(self, row):
        reward = None if self.chances[row] is None else float(self._random.random() < self.chances[row])
        return Response([row], [1], [True], [-1.0], reward=reward, feedback=self.feedback)

    def is_unfinished(self, _):
        return False


@pytest.fixture(scope="module")
def play(tiny_model):
    policy = make_learner(tiny_model).policy

    def play(coins, count, *keys, between=lambda step: None):
        """Returns what each step selected, with the calls that it made."""
        recipe = snugfit.load_recipe(overrides=["model=m", "objective.name=grpo", "train.batch_size=8", *keys])
        rows = np.ones(len(coins.chances), dtype=int)
        selection = selection_for(
            recipe, rows, Batches(rows, recipe), objective_class(recipe.objective)(policy, recipe)
        )
        history, played = History(), []
        for step in range(1, count + 1):
            between(step)
            before, coins.calls = json.dumps(asdict(history)), []
            selected = selection.collect(step, history, coins)
            assert json.dumps(asdict(history)) == before  # A checkpoint may still be written from it.
            history = History(**json.loads(json.dumps(asdict(selected.history))))
            played.append(SimpleNamespace(batch=selected.batch, calls=coins.calls, **selected.batch.metrics))
        return played

    return play


def trained_rows(step):
    return Counter(int(one.input_ids[0]) for one in step.batch.samples if one.weights.any())


def test_a_signal_costs_less_than_half_the_tokens(play):
    def cost(played):
        return sum(step.sampled_tokens for step in played) / sum(sum(trained_rows(step).values()) for step in played)

    chances = [0.0] * 50 + [1.0] * 30 + [0.5] * 16
    selected, plain = play(Coins(chances), 60), play(Coins(chances), 60, "objective.select_prompts=false")
    assert cost(selected) < cost(plain) / 2
    assert statistics.fmean(len(trained_rows(step)) for step in selected[10:]) > 7
    drawn = Counter(chances[row] for step in selected[10:] for call in step.calls for row in call.rows)
    assert 0 < drawn[0] / 50 < drawn[0.5] / 16 / 5 and 0 < drawn[1] / 30 < drawn[0.5] / 16 / 5


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("chances", [[0.0] * 99, [1.0] * 99, [None] * 99, [0.0], [0.5, 1, 0], MIXED])
def test_a_step_is_bounded_and_its_seeds_differ(play, chances, size):
    for step in play(Coins(chances), 15, f"objective.group_size={size}"):
        assert 1 <= len(step.calls) <= 2 and all(sum(call.sizes) <= 8 * size for call in step.calls)
        numbers = [number for call in step.calls for number in call.numbers]
        assert len(set(numbers)) == len(numbers)
        assert step.sampled_tokens == sum(sum(call.sizes) for call in step.calls)
        assert max(trained_rows(step).values(), default=0) <= size
        if len(set(chances)) == 1:
            assert (step.reward, step.no_signal_share) == (chances[0], 1)


def test_nothing_changes_while_every_group_has_a_signal(play):
    selected = play(Coins([0.5] * 21), 7, "objective.group_size=32")
    plain = play(Coins([0.5] * 21), 7, "objective.select_prompts=false")
    assert [[call.rows for call in step.calls] for step in selected] == [[step.calls[0].rows] for step in plain]
    assert {size for step in selected for size in step.calls[0].sizes} == {32}


@pytest.mark.parametrize("chances", [MIXED, [0.0] * 10 + [1.0] * 80 + [0.5] * 10, [0.15] * 100])
def test_the_logged_reward_is_that_of_all_prompts(play, chances):
    rewards = [step.reward for step in play(Coins(chances), 300)]
    assert statistics.fmean(rewards) == pytest.approx(statistics.fmean(chances), abs=0.02)
    assert min(rewards) >= 0 and max(rewards) <= 1


def test_the_logged_reward_follows_a_change_in_skipped_prompts(play):
    """The model forgets all that it had solved, and then masters what it never had."""
    coins = Coins([1.0] * 400 + [0.0] * 400 + [0.5] * 200)

    def change(step):
        if step == 100:
            coins.chances = [0.0] * 800 + [0.5] * 200
        if step == 200:
            coins.chances = [0.0] * 400 + [0.5] * 600

    played = play(coins, 300, between=change)
    for start, expected in [(80, 0.5), (100, 0.1), (200, 0.3)]:
        assert statistics.fmean(step.reward for step in played[start:][:19]) == pytest.approx(expected, abs=0.1)
    assert sum(400 <= row < 800 for step in played[-10:] for row in trained_rows(step)) > 20


def test_a_replaced_group_is_not_trained_on_even_with_a_kl_penalty(play):
    for step in play(Coins(MIXED), 10, "objective.beta=0.1", "train.batch_size=10"):
        rows = {int(one.input_ids[0]) for one in step.batch.samples}
        assert len(rows) == max(10, len(trained_rows(step))) and step.batch.size == len(step.batch.samples)


@pytest.mark.parametrize(("feedback", "are_skipped"), [("", {0.0, 1.0}), ("Line 3 is wrong.", {1.0})])
def test_sdpo_keeps_the_prompts_that_fail_with_feedback(play, feedback, are_skipped):
    played = play(Coins(MIXED, feedback), 60, "objective.name=sdpo")
    drawn = Counter(row for step in played for row in {row for call in step.calls for row in call.rows})
    usual = {chance: statistics.fmean(drawn[row] for row in range(100) if MIXED[row] == chance) for chance in MIXED}
    assert {chance for chance in usual if usual[chance] < usual[0.5] / 2} == are_skipped


def test_sdpo_learns_from_passing_responses_whose_rewards_differ(play):
    played = play(Coins(MIXED), 20, "objective.name=sdpo", "objective.success_score=0")
    drawn = Counter(MIXED[row] for step in played[10:] for call in step.calls for row in call.rows)
    assert drawn[0.5] > 2 * (drawn[0] + drawn[1])


def test_with_a_shell_the_teacher_of_sdpo_sees_the_commands_that_passed(play):
    class Agents(Coins):
        def _response(self, row):
            response = super()._response(row)
            for command in ("ls", "fix it" if response.reward else "break it"):
                call = {"function": {"name": "bash", "arguments": {"command": command}}}
                response.messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": ""}]
            response.forks = [Response([row], [token], [True], [-1.0]) for token in (2, 3)]
            return response

    agents, seen = Agents([0.5]), []
    agents.renderer.with_hint = lambda prompt, hint: seen.append(hint) or prompt
    (step,) = play(agents, 1, "objective.name=sdpo", "objective.tools=bash")
    assert len(set(seen)) == 1 and "$ ls\n$ fix it\n" in seen[0]
    assert len(step.batch.example["responses"][0]["messages"]) == 4
    # Each fork of an episode is a sample of its own, in GRPO too.
    for one in (step, *play(agents, 1, "objective.tools=bash")):
        assert [sample.input_ids.tolist() for sample in one.batch.samples] == [[0, 2], [0, 3]] * 8


# Whole runs

REWARD = "def some(completion, kind):\n    return [0, 1, sum(completion.encode()) % 2][kind]\n"
PROMPTS = [{"prompt": f"task {n}", "kind": n % 3} for n in range(24)]
KEYS = ["objective.name=grpo", "objective.reward=own.py:some", "objective.group_size=4", "objective.max_new_tokens=3"]
KEYS += ["data.split=[1,0,0]", "train.schedule=constant", "train.warmup=0", "train.eval_every=99"]


def selection_of(run="run"):
    names = "reward", "sampled_tokens", "sampled_prompts", "skipped_prompts", "no_signal_share"
    return [[line[name] for name in names] for line in steps(run)]


@pytest.fixture
def _reward():
    Path("own.py").write_text(REWARD)


@pytest.mark.parametrize("name", ["grpo", slow("sdpo")])
@pytest.mark.usefixtures("_reward")
@unplanned
def test_a_resumed_run_selects_and_learns_as_an_unbroken_one(name, tiny_model):
    keys = [*KEYS, f"objective.name={name}"]
    train(tiny_model, *keys, "train.steps=6", rows=PROMPTS, output="unbroken")
    for count in (3, 6):
        train(tiny_model, *keys, f"train.steps={count}")
    assert selection_of() == selection_of("unbroken") and sum(line["skipped_prompts"] for line in steps()[3:]) > 5
    assert torch.equal(flat(weights()), flat(weights("unbroken")))
    with pytest.raises(snugfit.InputError, match="select_prompts was true"):
        train(tiny_model, *keys, "train.steps=7", "objective.select_prompts=false")


@pytest.mark.slow
@pytest.mark.usefixtures("_reward")
@unplanned
def test_two_processes_select_and_resume_as_one_does(tiny_model, some_plan):
    train(tiny_model, *KEYS, "train.steps=5", rows=PROMPTS, output="one")
    for count in (3, 5):
        codes, _ = runs.run_on_two(some_plan, job(tiny_model, *KEYS, f"train.steps={count}", "fit.sharding=replicate"))
        assert codes == [0, 0]
    assert selection_of() == selection_of("one")


@pytest.mark.slow
@pytest.mark.usefixtures("_reward")
@unplanned
def test_a_checkpoint_holds_nothing_of_the_step_that_is_sampled_ahead(tiny_model):
    """The weights stand still, since those that sampled ahead are not saved."""
    with stand_in([tiny_model, "--enable-lora"]) as server:
        keys = [*KEYS, "objective.sampler=vllm", f"objective.sampler_url={server.url}", "objective.sample_ahead=true"]
        keys += ["train.learning_rate=0", "train.steps=6", "train.save_every=3"]
        train(tiny_model, *keys, rows=PROMPTS)
        unbroken = selection_of()
        Path("run/checkpoints/step-6/state.json").write_text("damaged")
        Path("run/run.json").write_text(json.dumps(runs.record() | {"status": "running"}))
        seconds = [line["seconds"] for line in steps()]
        train(tiny_model, *keys)
    again = [line["seconds"] for line in steps()]
    assert again[:3] == seconds[:3] and again[3] != seconds[3]
    assert selection_of() == unbroken and sum(line["skipped_prompts"] for line in steps()[3:]) > 5
