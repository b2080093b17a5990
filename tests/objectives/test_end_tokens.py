"""A base student learns to stop from an instruct teacher, although that ends its answers with another token."""

import json
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from runs import job, train
from stand_in_vllm import StandIn
from tiny import CHATML, save_tiny_model, stock_model, tiny_tokenizer

import snugfit
from snugfit.data.rendering import load_renderer
from snugfit.objectives.teacher_format import TeacherFormat
from snugfit.sampling.rollouts import Response

pytestmark = pytest.mark.usefixtures("unplanned")
END_OF_TEXT, END_OF_TURN = 0, 2
PROMPTS = [{"prompt": f"task {n}"} for n in range(8)]
KEYS = "objective.name=distill objective.max_new_tokens=2 objective.group_size=3 data.split=[1,0,0] train.steps=4"
KEYS += " tuning.method=full train.learning_rate=5e-3 train.eval_every=9"


def model_that_stops(folder, end, template, logit):
    """A model that gives `end` about this logit after any text, through one constant direction of its states."""
    save_tiny_model(folder, template=template, eos_token_id=end)
    model = stock_model(folder)
    model.model.embed_tokens.weight.data[:, 0] = 1
    model.model.norm.weight.data[0] = 1
    model.lm_head.weight.data[:, 0] = 0
    model.lm_head.weight.data[end, 0] = logit / 8
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer(template)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)
    tokenizer.save_pretrained(folder)
    return folder


def chance_to_stop(folder):
    ids = load_renderer(folder).prompt_ids([{"role": "user", "content": "task 1"}])
    return stock_model(folder)(torch.tensor([ids])).logits[0, -1].softmax(-1)[END_OF_TEXT].item()


@contextmanager
def serving(folder, shows_template):
    with StandIn(["serve", str(folder)], {}) as server:
        tokenizer = server.engine.tokenizer

        def tokenize(model, messages, add_generation_prompt):
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=add_generation_prompt, tokenize=False)
            return {"tokens": tokenizer.encode(text)}

        if shows_template:
            server.engine.routes["/tokenize"] = tokenize
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield ["objective.teacher=openai:" + str(folder), f"objective.teacher_url={server.url}"]
        server.shutdown()


@pytest.fixture
def teacher():
    return model_that_stops(Path("teacher").absolute(), END_OF_TURN, CHATML, logit=9)


@pytest.mark.parametrize(("template", "divergence"), [(None, "forward_kl"), (CHATML, "reverse_kl")])
def test_with_a_local_teacher(template, divergence, teacher):
    student = model_that_stops(Path("student"), END_OF_TEXT, template, logit=6)
    train(student, *KEYS.split(), f"objective.teacher={teacher}", f"objective.divergence={divergence}", rows=PROMPTS)
    assert chance_to_stop("run/model") > chance_to_stop(student) + 0.05


@pytest.mark.parametrize("shows_template", [True, False])
def test_with_a_served_teacher(shows_template, teacher):
    student = model_that_stops(Path("student"), END_OF_TEXT, None, logit=6)
    with serving(teacher, shows_template) as keys:
        train(student, *KEYS.split(), *keys, rows=PROMPTS)
    assert chance_to_stop("run/model") > chance_to_stop(student) + 0.05


@pytest.mark.parametrize("template", [None, CHATML])
def test_the_teacher_reads_a_chat_as_it_would_have_written_it(template, teacher):
    student, own = load_renderer(model_that_stops(Path("student"), END_OF_TEXT, template, 6)), load_renderer(teacher)
    chat = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
    form = TeacherFormat(student, own.stop_ids, own.prompt_ids)
    prompt = form.prompt(student.prompt_ids(chat), {"messages": chat}, has_tools=False)
    read = form.sample(prompt, Response([], [7, END_OF_TEXT], [True, True]))
    assert read.input_ids.tolist() == [*own.prompt_ids(chat), 7, END_OF_TURN]
    assert TeacherFormat(own, own.stop_ids, own.prompt_ids).ends is None


def test_the_divergence_is_by_default_forward_unless_the_teacher_is_served(tiny_model):
    def default(*keys):
        recipe = snugfit.load_recipe(overrides=job(tiny_model, "objective.name=distill", *keys))
        return json.loads(recipe.model_dump_json())["objective"]["divergence"]

    assert default("objective.teacher=a/b") == "forward_kl"
    assert default("objective.teacher=openai:b", "objective.teacher_url=http://127.0.0.1:1") == "reverse_kl"
