"""Calls that a template writes are read back, and their results are put where the template puts them."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from snugfit.data.rendering import load_renderer
from snugfit.sampling.tool_calls import Call, read_turn

ARGUMENTS = {
    "code": '    print("a</think>b", {x: 1})\n\n\tpass\n',
    "digits": "12",
    "count": 3,
    "fast": True,
    "paths": ["a", "b"],
    "env": {"depth": 1.5},
}
TYPES = ["string", "string", "integer", "boolean", "array", "object"]
PROPERTIES = {name: {"type": kind, "description": name} for name, kind in zip(ARGUMENTS, TYPES, strict=True)}
SCHEMA = {"name": "run", "description": "Runs it", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": SCHEMA}]
FAMILIES = ["qwen3_coder", "qwen3_6", "gemma4_v10", "gemma4_v9", "gptoss", "mistral_medium_3_5", "glm4_7", "glm4moe"]


@pytest.mark.parametrize("template", [*FAMILIES, "glm4_7 without its config", "qwen3"])
def test_a_rollout_with_calls_is_the_text_that_the_template_writes(model_with, tmp_path, template):
    model = shutil.copytree(model_with(template.split()[0]), tmp_path / "model")
    if template in {"glm4_7", "glm4moe"}:
        stops = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(["<|user|>", "<|observation|>"])
        (model / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    kwargs = {"enable_thinking": True} if "gemma" in template else None
    renderer = load_renderer(str(model), chat_template_kwargs=kwargs)
    made = [ARGUMENTS] if template == "gptoss" else [ARGUMENTS, {}]
    calls = [{"id": f"call{n:05}", "function": {"name": "run", "arguments": given}} for n, given in enumerate(made)]
    thought = dict.fromkeys(["reasoning_content", "thinking"], "Not <tool_call>{}</tool_call> yet.")
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": calls} | thought]
    messages += [{"role": "tool", "content": f"out{n}", "tool_call_id": call["id"]} for n, call in enumerate(calls)]
    if template == "gptoss":
        messages[1]["thinking"] = "Not to=functions.run yet."
    prompt, whole = (
        renderer.tokenizer.apply_chat_template(chat, TOOLS, add_generation_prompt=True, tokenize=False)
        for chat in (messages[:1], messages)
    )

    # A sampler writes the template's text up to the first stop token.
    ids = renderer.tokenizer.encode(whole.removeprefix(prompt), add_special_tokens=False)
    stop = next((at + 1 for at, token in enumerate(ids) if token in renderer.stop_ids), None)
    sampled = ids[: stop or ids.index(renderer.tokenizer.convert_tokens_to_ids("<|observation|>"))]
    assert read_turn(renderer.decode_answer(sampled), TOOLS, prompt).calls == [Call("run", given) for given in made]
    between = renderer.result_ids([("run", f"out{n}") for n in range(len(made))], TOOLS)
    assert prompt + renderer.codec.decode(sampled + between) == whole


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"count": 1}',
            [Call("run", {"count": 1})],
        ),
        ('<|python_tag|>{"name": "run", "parameters": {}}', [Call("run")]),
        ('<think>Hm.</think>[TOOL_CALLS] [{"name": "run", "arguments": {}}]', [Call("run")]),
        ('<tool_call>{"name": "run", "arguments": {"code": "a\nb"}}', [Call("run", {"code": "a\nb"})]),
        ('A <think> tag. <tool_call>{"name": "run"}</tool_call>', [Call("run")]),
        ("[TOOL_CALLS]run[ARGS]{oops[TOOL_CALLS]run[ARGS]{}", [Call(None), Call("run")]),
        ("<|tool_call>call:run{code:}<tool_call|>", [Call(None)]),
        ("<tool_call>run it</tool_call>", [Call(None)]),
        ("[THINK][TOOL_CALLS]run[ARGS]{}[/THINK]No.", []),
        ("<|channel>thought\n<|tool_call>call:run{}<tool_call|>", []),
        ("", []),
    ],
)
def test_what_models_write_beyond_their_templates(text, expected):
    assert read_turn(text, TOOLS).calls == expected
