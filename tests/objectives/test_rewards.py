"""Reward functions as users write them, and what the health guards make of rewards."""

import random
from pathlib import Path

import pytest

from snugfit import InputError
from snugfit.recipe.objective_records import OBJECTIVES
from snugfit.tasks.rewards import RewardFunction
from snugfit.training.health import Health, NotLearningError

ASKED = [{"role": "user", "content": "Add."}]
ROW = {"prompt": "Add.", "text": "Add.", "wanted": "42", "response": "The answer is 42."}


def reward(source):
    Path("own.py").write_text(f"import numpy\n{source}")
    return RewardFunction("own.py:f")


@pytest.mark.parametrize(
    ("source", "prompt", "score"),
    [
        ("def f(completions, wanted, **_): return [c == w for c, w in zip(completions, wanted)]", "Add.", (1, "")),
        ("def f(prompts, completions): return numpy.array([len(p) for p in prompts])", "Add.", (4, "")),
        ("def f(completions, **_): return [int(c[0]['content']) for c in completions]", ASKED, (42, "")),
        ("def f(completions, **given): return [len(p[-1]['content']) for p in given['prompts']]", ASKED, (4, "")),
        ("def f(completions): return [None]", "Add.", (None, "")),
        ("async def f(completion): return numpy.float32(0.5), 'Half.'", "Add.", (0.5, "Half.")),
        ("def f(**given): return given['completion'] in given['row']['response']", "Add.", (1, "")),
        ("def f(completion, messages): messages.append(completion); return len(messages)", "Add.", (2, "")),
    ],
)
def test_the_usual_ways_to_write_a_reward_work(source, prompt, score):
    function, question = reward(source), {"row": ROW | {"prompt": prompt}, "messages": list(ASKED)}
    assert [function("42", "42", question) for _ in range(2)] == [score] * 2


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def f(text): return len(text)", "Name that parameter `completion`"),
        ("def f(solution, ground_truth, **_): return 1", "Name that parameter `completion`"),
        ("def f(completion, response): return completion == response", r"read row\['response'\]"),
        ("def f(completion): return [len(c) for c in completion]", r"returned \[1, 1\] for one answer"),
        ("def f(completions, completion_ids): return [1]", "takes `completion_ids`"),
        ("def f(completion): exec('raise SystemExit')", r"raised SystemExit:  \(line 2\)"),
        ("raise SystemExit(2)", "cannot be imported"),
    ],
)
def test_a_reward_that_would_mislead_is_refused(source, said):
    with pytest.raises(InputError, match=said):
        reward(source)("42", "42", {"row": ROW, "messages": ASKED})


def test_one_held_out_prompt_that_flips_is_no_collapse():
    health = Health()
    for score in (1.0, 0.0, 0.0):
        health.add_validation([score])
        health.check(OBJECTIVES["grpo"], is_last_step=True)


def train_on(shares_solved, chance):
    """Steps of 4 prompts, each of which all 8 responses pass or all fail, with nothing held out."""
    health = Health()
    for share in shares_solved:
        rewards = [float(chance.random() < share) for _ in range(4)]
        health.add_step([[reward] * 8 for reward in rewards], rewards, has_signal=True)
        health.add_validation(None)
        health.check(OBJECTIVES["grpo"], is_last_step=False)


def test_a_row_of_hard_prompts_is_no_collapse_but_a_fall_is():
    for seed in range(20):
        train_on([0.5] * 100, random.Random(seed))
    with pytest.raises(NotLearningError, match="collapsed"):
        train_on([0.5] * 50 + [0.0] * 24, random.Random(0))
