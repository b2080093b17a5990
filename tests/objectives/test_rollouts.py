"""Turns, tools and hints, with a sampler that says what the test has scripted."""

import threading
from pathlib import Path

import numpy as np
import pytest
import trl
from oracle import make_learner, sample
from tiny import CHATML, save_tiny_model, tiny_tokenizer, write_jsonl

import snugfit
from snugfit.data.rendering import Renderer
from snugfit.data.tokenizing import Piece
from snugfit.objectives import hints
from snugfit.objectives.grpo import Grpo
from snugfit.objectives.responses import after_prompt
from snugfit.sampling.rollouts import Response, Rollouts
from snugfit.sampling.sampler import Generation
from snugfit.sampling.speakers import check_tools
from snugfit.sampling.tool_calls import Call, read_turn
from snugfit.tasks.environments.toolbox import Toolbox

FUNCTIONS = '''
import threading

pair = threading.Barrier(2, timeout=20)
checked = threading.Event()

def double(number: int) -> int:
    """Double a number.

    Args:
        number: Any.
    """
    return 2 * number

def meet() -> str:
    """Wait for another call."""
    pair.wait()
    return "met"

async def later() -> str:
    """Answer in time."""
    return "awaited"

def leave() -> str:
    """Exit."""
    raise SystemExit(3)

def bare(number):
    pass

def score(completion, response):
    checked.set()
    return {"score": len(completion), "feedback": response}
'''
TEMPLATES = Path(trl.__file__).parent / "chat_templates"


@pytest.fixture(autouse=True)
def _functions(_own_folders):
    Path("own.py").write_text(FUNCTIONS)


def call(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


class Scripted:
    context, concurrency = None, 1

    def __init__(self, renderer, turns, between=None):
        self.renderer, self.turns, self.between = renderer, iter(turns), between

    def as_finished(self, prompts, settings, seeds, limits):
        ids = [*self.renderer.codec.join([Piece(next(self.turns), after="")]), self.renderer.stop_ids[0]]
        for index, limit in enumerate(limits):
            if index and self.between:
                self.between()
            kept = ids[:limit]
            yield index, Generation("", "stop" if kept == ids else "length", 0, 0, 0, kept, [-1.0] * len(kept))


def respond(model, turns, *more, rows=None, between=None):
    write_jsonl("rows.jsonl", rows or [{"prompt": "Double 21."}])
    keys = [f"model={model}", "data.train=rows.jsonl", "objective.name=sdpo", "objective.group_size=1"]
    recipe = snugfit.load_recipe(overrides=[*keys, "objective.reward=own.py:score", *more])
    data = snugfit.prepare(recipe)
    with Rollouts(Scripted(data.renderer, turns, between), data.renderer, recipe, lambda job, items: job(items)) as own:
        response = own.graded(data.train, [0])[0][0]
    unsampled = [token for token, sampled in zip(response.ids, response.sampled, strict=True) if not sampled]
    return response, data.renderer.codec.decode(unsampled), data.renderer


@pytest.mark.parametrize("template", ["qwen2_5.jinja", None])  # with a place for tools, and without
def test_a_response_with_tools_is_the_chat_that_the_template_writes(template, tmp_path):
    model = save_tiny_model(tmp_path / "model", template=(TEMPLATES / template).read_text() if template else CHATML)
    turns = [call("double", '{"number": 21}'), "It is 42."]
    response, unsampled, renderer = respond(model, turns, "objective.tools=own.py:double")

    function = {"name": "double", "arguments": {"number": 21}}
    chat = [
        {"role": "user", "content": "Double 21."},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]},
        {"role": "tool", "content": "42"},
        {"role": "assistant", "content": "It is 42."},
    ]
    tools = Toolbox([f"{Path('own.py').absolute()}:double"]).schemas
    expected = renderer.tokenizer.apply_chat_template(chat, tools=tools, tokenize=False)
    assert renderer.codec.decode(response.prompt + response.ids) + "\n" == expected
    one = after_prompt(response.prompt, response)
    assert renderer.codec.decode(one.input_ids[one.loss_mask]) == "".join(f"{turn}<|im_end|>" for turn in turns)
    assert "42" in unsampled and len(response.log_probs) == one.supervised_tokens
    assert (response.answer, response.reward) == ("It is 42.", 9) and "<tool_response>" in response.feedback


def test_calls_run_at_once_up_to_their_limit(tiny_model):
    turns = ["\n".join([call("meet")] * 3), "Done."]
    _, results, _ = respond(tiny_model, turns, "objective.tools=own.py:meet", "objective.max_parallel_calls=2")
    assert results.count("\nmet\n") == 2 and results.count("was not run") == 1


@pytest.mark.parametrize(
    ("written", "result"),
    [
        (call("triple"), "no tool `triple`"),
        (call("double", '{"wrong": 1}'), "TypeError"),
        (call("later"), "\nawaited\n"),
        (call("leave"), "SystemExit: 3"),
        (call("double", "{broken"), "cannot be read"),
        (call("python", '{"code": "import helper; print(helper.SECRET * 2)"}'), "\n84\n"),
        (call("python", '{"code": "1 / 0"}'), "ZeroDivisionError"),
    ],
)
def test_the_model_reads_what_its_call_did(written, result, tiny_model):
    task = {"task_id": 1, "prompt": "Set x.", "tests": "assert x == 1", "files": {"helper.py": "SECRET = 42"}}
    keys = "objective.tools=[python, own.py:double, own.py:later, own.py:leave]", "objective.reward=tests"
    response, results, _ = respond(tiny_model, [written, "x = 1"], *keys, rows=[task])
    assert result in results and response.reward == 1


def test_the_earlier_answers_of_a_prompt_are_not_shown_as_learnt(tiny_model, cli):
    write_jsonl(
        "rows.jsonl", [{"prompt": [{"role": role, "content": "Hi."} for role in ("user", "assistant", "user")]}]
    )
    keys = f"model={tiny_model}", "data.train=rows.jsonl", "objective.name=grpo", "objective.reward=own.py:score"
    assert "tokens, 0 of them" in cli("prepare", *keys, "--show", 1).out


def test_what_is_no_task_file_to_learn_from_gets_its_remedy(tiny_model, cli, monkeypatch):
    Path("prompts.csv").write_text("prompt\nAdd one.\n")
    task = {"task_id": 1, "prompt": "Set x.", "tests": "assert x == 1"}
    monkeypatch.setattr("snugfit.tasks.task_files._hub_rows", lambda *_: [("row 1", task)])
    keys = "prepare", f"model={tiny_model}", "objective.name=grpo"
    assert "a function as objective.reward" in cli(*keys, "data.train=prompts.csv").err
    assert "as in mbpp:train" in cli(*keys, "data.train=mbpp").err
    assert cli(*keys, "data.train=mbpp:train").code == 0


def test_turns_and_tokens_are_limited(tiny_model):
    again, tool = [call("double", '{"number": 1}')] * 9, "objective.tools=own.py:double"
    assert respond(tiny_model, again, tool, "objective.max_turns=3")[1].count("<tool_response>") == 2
    for limit in (10, 80, 150):
        response = respond(tiny_model, again, tool, f"objective.max_new_tokens={limit}")[0]
        assert len(response.ids) <= limit and response.is_cut_off and response.sampled[-1]


def test_a_check_begins_while_others_are_still_sampled(tiny_model):
    from snugfit.tasks.user_functions import load_function

    checked: threading.Event = load_function(f"{Path('own.py').absolute()}:score", "").__globals__["checked"]
    seen = []
    respond(tiny_model, ["x"], "objective.group_size=2", between=lambda: seen.append(checked.wait(20)))
    assert seen == [True]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "gemma", "qwen3_6"])
def test_the_calls_of_real_templates_are_read(template):
    renderer = Renderer(tiny_tokenizer((TEMPLATES / f"{template}.jinja").read_text()))
    toolbox = Toolbox([f"{Path('own.py').absolute()}:double"])
    check_tools(toolbox.schemas, renderer)
    written = renderer.call_text("double", {"number": 21}, toolbox.schemas)
    assert read_turn(written, toolbox.schemas).calls == [Call("double", {"number": 21})]
    between = renderer.codec.decode(renderer.result_ids([("double", "forty-two")], toolbox.schemas))
    assert "forty-two" in between and "probe" not in between


def test_json_and_thoughts_are_no_calls():
    schemas = Toolbox(["python"]).schemas
    for text in ('{"name": "Ada"}', f"<think>{call('python')}</think>No.", f"<think>{call('python')}"):
        assert read_turn(text, schemas).calls == []


def test_a_tool_without_a_description_is_refused():
    with pytest.raises(snugfit.InputError, match="type hints"):
        Toolbox([f"{Path('own.py').absolute()}:bare"])


def test_the_teacher_sees_the_best_other_answer_or_else_the_feedback():
    group = [
        Response([], answer=answer, reward=reward, feedback="Too slow.")
        for answer, reward in [("poor", 0.2), ("fair", 0.6), ("<think>Hm.</think>good", 0.9), ("lost", None)]
    ]
    seen = [hints.from_group(response, group, 0.5) for response in group]
    assert seen == [hints.from_answer(answer) for answer in ("good", "good", "fair", "good")]
    feedback = hints.from_feedback("Too slow.")
    assert [hints.from_group(response, group, 1.0) for response in group] == [feedback] * 3 + [None]
    assert hints.from_group(group[2], group, 0.8) is None


def test_a_hint_ends_the_last_question():
    renderer = Renderer(tiny_tokenizer())
    chat = [{"role": role, "content": role * 2} for role in ("system", "user", "assistant", "user")]
    hinted = renderer.with_hint(renderer.prompt_ids(chat), " Hint.")
    chat[-1]["content"] += " Hint."
    expected = renderer.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert renderer.codec.decode(hinted) == expected
    assert renderer.codec.decode(renderer.with_hint(renderer.text_ids("def f"), " Hint.")) == "Hint.\n\ndef f"


def test_every_answer_of_a_row_and_half_of_a_text_is_a_gold_answer():
    chat = sample(range(10), 2)
    chat.loss_mask[3:5] = True
    found = [(len(prompt), gold.tolist()) for prompt, gold in hints.answers_in((chat, sample(range(6), 6)))]
    assert found == [(3, [3, 4]), (8, [8, 9]), (3, [3, 4, 5])]
    assert np.array_equal(next(hints.answers_in((chat,)))[0], [0, 1, 2])


def test_grpo_does_not_rank_an_unfinished_response_as_a_wrong_one(tiny_model, capsys):
    reasoning = "<think>" + " ".join(map(str, range(99)))
    texts = {"x = 1": 1.0, "x = 2": 0.0, reasoning: None, "Well, " * 99: 0.0}

    class Varied(Scripted):
        def as_finished(self, prompts, settings, seeds, limits):
            for index, limit in enumerate(limits):
                yield index, next(super().as_finished(prompts, settings, seeds, [limit]))[1]

    write_jsonl("rows.jsonl", [{"task_id": "x", "prompt": "Set x.", "tests": "assert x == 1"}])
    keys = "data.train=rows.jsonl objective.name=grpo objective.group_size=4 objective.max_new_tokens=40"
    recipe = snugfit.load_recipe(overrides=[f"model={tiny_model}", *keys.split()])
    data = snugfit.prepare(recipe)
    with Rollouts(Varied(data.renderer, texts), data.renderer, recipe, lambda job, items: job(items)) as own:
        batch = Grpo(make_learner(tiny_model).policy, recipe).collect(data.train, [0], own)
    assert batch.rewards == [[reward for reward in texts.values() if reward is not None]] and len(batch.samples) == 3
    assert "objective.max_new_tokens" in capsys.readouterr().err
