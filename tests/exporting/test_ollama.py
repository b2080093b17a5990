import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import runs
import torch
from exporting.programs import llama_server, needs, ollama_server
from exporting.tuned import SERVED, edit_json, save_model_with, save_run, stock, train_tokenizer
from tiny import CHATML, save_tiny_model

import snugfit
from snugfit.data.template_fixes import with_preamble
from snugfit.exporting.gguf_vocabulary import PRE_TOKENIZERS
from snugfit.exporting.ollama_renderers import RENDERERS, SAMPLE_CHATS, fingerprint

REAL = Path(find_spec("trl").origin).parent / "chat_templates"
EDITED = CHATML.replace("{{ m.role }}\n", '{{ m.role | upper }} says """{{ "{{" }}\t\\ \n')
TURNS = ["def f():\n\treturn {{ 1 }}", "It is a set.", "And  größe?", "A name.", "Thanks"]
CHAT = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(TURNS)]
OWN = {"edited": EDITED, "fallback": with_preamble(CHATML, {"tools": False, "system": True, "system_alone": True})}
# Devstral's template is like this one of Mistral's, but lets the user speak only after an answer without calls.
OWN["devstral"] = (
    "{% for m in messages if m.role == 'user' or m.role == 'assistant' and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate.') }}{% endif %}"
    "{% endfor %}"
) + re.sub(
    "(?s)'You are Mistral.*?response.'", "'Write code.'", (REAL / "mistral_medium_3_5.jinja").read_text(), count=1
)
# The keys are in the order in which Ollama writes them.
PARAMETERS = {
    "type": "object",
    "required": ["path"],
    "properties": {"path": {"type": "string", "description": "Where"}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"It can {name}.", "parameters": PARAMETERS}}
    for name in ("read", "run", "remove")
]
CALLS = [{"function": {"name": name, "arguments": {"path": f"{name}.py"}}} for name in ("read", "run", "remove")]
TOOL_CHAT = [
    CHAT[0],
    {"role": "assistant", "content": "Let me look.", "tool_calls": CALLS},
    *({"role": "tool", "content": text} for text in ("x = 1", "It ran.", "Gone")),
    {"role": "assistant", "content": "", "tool_calls": CALLS[:1]},
    {"role": "tool", "content": "No such file"},
    *CHAT[1:3],
]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def create(ollama, name):
    """Export a model that can infill and has the named template, and add it to Ollama."""
    template = OWN.get(name) or (REAL / f"{name}.jinja").read_text()
    extra = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|eot_id|>"]
    tokenizer = train_tokenizer(PRE_TOKENIZERS["qwen2"], template=template, extra=extra)
    tokenizer.eos_token = "<|eot_id|>" if "llama" in name else "<|im_end|>"
    base = save_model_with(tokenizer, "base", "qwen3" if name == "qwen3" else "llama", max_position_embeddings=2048)
    snugfit.export(base, "ollama", "out", verify=False)
    ollama.run("ollama", "create", name, "-f", "out/Modelfile")

    def ask(route, **body):
        options = {"num_predict": 1, "num_thread": 1, "num_ctx": 2048}
        return ollama.ask(route, model=name, stream=False, options=options, **body)

    return tokenizer, ask


@needs("ollama")
@pytest.mark.parametrize("name", ["edited", "qwen3", "llama3_1", "mistral"])
def test_ollama_renders_chats_as_the_trained_template_does(ollama, name):
    tokenizer, ask = create(ollama, name)
    for system in ([], [{"role": "system", "content": "Be brief."}]):
        for chat in (system + CHAT[:count] for count in (1, 3, 5)):
            rendered = ask("api/chat", messages=chat, _debug_render_only=True)["_debug_info"]["rendered_template"]
            expected = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            assert rendered == expected.removeprefix("<s>")
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ask("api/chat", messages=chat)["prompt_eval_count"] == len(ids)  # so BOS is there once
    infill = ask("api/generate", prompt="def f(", suffix="):", _debug_render_only=True)["_debug_info"]
    assert infill["rendered_template"] == "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"


@needs("ollama")
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "fallback", "devstral"])
def test_ollama_has_both_infilling_and_the_trained_tool_format(ollama, name):
    tokenizer, ask = create(ollama, name)
    # Later versions prefer the Jinja template if it has more capabilities. It can have completion, tools and thinking.
    assert {"completion", "insert", "tools"} <= set(ollama.ask("api/show", model=name)["capabilities"])
    for system in ([], [{"role": "system", "content": "Be brief."}]):
        for chat, tools in ((system + TOOL_CHAT[:count], TOOLS[:count]) for count in (1, 5, 7, 9)):
            reply = ask("api/chat", messages=chat, tools=tools, _debug_render_only=True)
            expected = tokenizer.apply_chat_template(chat, tools=tools, tokenize=False, add_generation_prompt=True)
            for value in [*tools, *(tool["function"] for tool in tools), *(c["function"]["arguments"] for c in CALLS)]:
                expected = expected.replace(json.dumps(value), json.dumps(value, separators=(",", ":")))
            assert reply["_debug_info"]["rendered_template"] == expected.removeprefix("<s>")
    for first in (1, 2):  # as when Ollama has dropped the start of a long chat
        reply = ask("api/chat", messages=system + TOOL_CHAT[first:], tools=TOOLS, _debug_render_only=True)
        assert all(text in reply["_debug_info"]["rendered_template"] for text in ("Be brief.", "It can run.", "Gone"))


@needs("ollama")
@pytest.mark.parametrize("name", ["qwen3_coder", "qwen3_coder_next", "qwen3_5_think", "qwen3_6"])
def test_ollama_writes_tools_as_xml_with_its_own_renderer_and_still_infills(ollama, name):
    tokenizer, ask = create(ollama, name)

    def rendered(route="api/chat", **body):
        return ask(route, _debug_render_only=True, **body)["_debug_info"]["rendered_template"]

    chosen = RENDERERS[fingerprint([rendered(messages=chat, tools=tools) for chat, tools in SAMPLE_CHATS])]
    assert f"RENDERER {chosen}" in Path("out/Modelfile").read_text()
    for chat, tools in [(CHAT, None), *((TOOL_CHAT[:count], TOOLS) for count in (1, 5, 7, 9))]:
        expected = tokenizer.apply_chat_template(chat, tools=tools, tokenize=False, add_generation_prompt=True)
        actual = rendered(messages=chat, tools=tools)
        # Around calls and their results, Ollama's renderer for Qwen3-Coder puts line breaks elsewhere.
        assert actual.split() == expected.replace("\n<|im_end|>", "<|im_end|>").split()
        assert actual == expected or ("coder" in name and tools and len(chat) > 1)
    assert rendered("api/generate", prompt=CHAT[0]["content"]) == rendered(messages=CHAT[:1])
    assert (
        rendered("api/generate", prompt="def f(", suffix="):") == "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"
    )


@pytest.mark.parametrize(
    ("name", "edit", "lines", "warning"),
    [
        ("qwen3_5_nothink", "", ["RENDERER qwen3.5", "PARSER qwen3.5"], '"think": false'),
        ("qwen3_coder", "", ["RENDERER qwen3-coder", "PARSER qwen3-coder"], None),
        ("qwen3_coder", "Reminder:", [], "refuse tools"),
        ("devstral", "", ["PARSER ministral"], None),
    ],
)
def test_a_renderer_of_ollama_is_chosen_only_for_the_template_that_it_reproduces(cli, name, edit, lines, warning):
    template = (OWN.get(name) or (REAL / f"{name}.jinja").read_text()).replace(edit, "")
    base = save_model_with(train_tokenizer(PRE_TOKENIZERS["qwen2"], template=template), "base")
    outcome = cli("export", base, "--format", "ollama", "--out", "out", "--no-verify")
    assert re.findall("(?m)^(?:RENDERER|PARSER) .*", Path("out/Modelfile").read_text()) == lines
    assert warning in outcome.err if warning else "Ollama" not in outcome.err


@needs("ollama")
@pytest.mark.parametrize("family", SERVED)
def test_the_own_engine_of_ollama_gives_the_trained_probabilities(ollama, family):
    tokenizer = train_tokenizer(PRE_TOKENIZERS[SERVED[family][0]])
    base = save_model_with(tokenizer, "base", family, **SERVED[family][1])
    snugfit.export(base, "ollama", "out", verify=False)
    ollama.run("ollama", "create", family, "-f", "out/Modelfile")
    options = {"num_predict": 1, "num_thread": 1, "temperature": 0}
    reply = ollama.ask(
        "api/chat", model=family, messages=CHAT, stream=False, logprobs=True, top_logprobs=10, options=options
    )
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = stock(base)(ids).logits[0, -1].log_softmax(-1).topk(10).values
    actual = torch.tensor([token["logprob"] for token in reply["logprobs"][0]["top_logprobs"]])
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)


@needs("ollama", "llama-server")
@pytest.mark.parametrize(
    ("family", "name"), [("mistral3", "devstral"), ("qwen3_moe", "qwen3_coder"), ("qwen3_5", "qwen3_5_think")]
)
def test_both_servers_return_the_call_that_a_current_model_was_trained_to_make(ollama, family, name, tmp_path):
    template, (splitting, changes) = OWN.get(name) or (REAL / f"{name}.jinja").read_text(), SERVED[family]
    markers = ["[TOOL_CALLS]", "[ARGS]"] * (name == "devstral")
    base = save_model_with(
        train_tokenizer(PRE_TOKENIZERS[splitting], template=template, extra=markers),
        "base",
        family,
        initializer_range=0.02,
        max_position_embeddings=2048,
        **changes,
    )
    rows = [{"messages": [CHAT[0], {"role": "assistant", "content": "", "tool_calls": CALLS[:1]}], "tools": TOOLS[:1]}]
    keys = "tuning.method=full train.steps=80 train.batch_size=1 train.learning_rate=0.005 data.split=[1,0,0]"
    runs.train(base, *keys.split(), "data.max_length=2048", rows=rows)
    snugfit.export("run", "ollama", "out", verify=False)

    ollama.run("ollama", "create", name, "-f", "out/Modelfile")
    request = {"messages": CHAT[:1], "tools": TOOLS[:1], "stream": False}
    options = {"temperature": 0, "num_predict": 100, "num_thread": 1, "num_ctx": 2048}
    (call,) = ollama.ask("api/chat", model=name, options=options, **request)["message"]["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == ("read", {"path": "read.py"})
    with llama_server("out/model.gguf", tmp_path) as server:
        (choice,) = server.ask("v1/chat/completions", temperature=0, max_tokens=100, **request)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("read", {"path": "read.py"})


@needs("ollama")
def test_ollama_returns_the_call_that_the_model_writes(ollama):
    answer = {"role": "assistant", "content": "", "tool_calls": CALLS[:1]}
    template = (REAL / "qwen2_5.jinja").read_text()
    # A tiny model only learns the exact prompt, so it is trained on JSON without spaces, as Ollama writes it.
    base = save_tiny_model("base", template=template.replace("tool | tojson", 'tool | tojson(separators=(",", ":"))'))
    rows = [{"messages": [CHAT[0], answer], "tools": TOOLS[:1]}]
    keys = "tuning.method=full train.steps=80 train.batch_size=1 train.learning_rate=0.005 data.split=[1,0,0]"
    runs.train(base, *keys.split(), rows=rows)
    Path("run/model/chat_template.jinja").write_text(template)
    snugfit.export("run", "ollama", "out", verify=False)
    ollama.run("ollama", "create", "caller", "-f", "out/Modelfile")
    options = {"temperature": 0, "num_predict": 100, "num_thread": 1}
    reply = ollama.ask("api/chat", model="caller", messages=CHAT[:1], tools=TOOLS[:1], stream=False, options=options)
    (call,) = reply["message"]["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == ("read", {"path": "read.py"})
    assert not reply["message"]["content"].strip()


@pytest.mark.parametrize(("name", "warns"), [("llama3_1", True), ("qwen2_5", False), ("edited", False)])
def test_a_tool_format_that_ollama_cannot_write_gives_a_warning(cli, name, warns):
    base = save_tiny_model("base", template=OWN.get(name) or (REAL / f"{name}.jinja").read_text())
    outcome = cli("export", base, "--format", "ollama", "--out", "out", "--no-verify")
    assert (outcome.code, "OLLAMA_GO_TEMPLATE=1" in outcome.err) == (0, warns)
    assert (".Tools" in Path("out/Modelfile").read_text()) == (name == "qwen2_5")


def test_the_modelfile_has_a_template_stop_strings_and_the_models_sampling_settings():
    base = save_tiny_model("base", template=EDITED)
    edit_json(base / "generation_config.json", do_sample=True, temperature=0.3, eos_token_id=[2, 0])
    snugfit.export(base, "ollama", "out", verify=False)
    lines = Path("out/Modelfile").read_text().splitlines()
    assert lines[0] == "FROM ./model.gguf" and lines[1].startswith("TEMPLATE") and Path("out/model.gguf").is_file()
    assert {'PARAMETER stop "<|im_end|>"', 'PARAMETER stop "<|endoftext|>"', "PARAMETER temperature 0.3"} <= {*lines}


def test_a_template_that_cannot_be_translated_is_refused(cli):
    base = save_tiny_model("base", template=CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"))
    outcome = cli("export", base, "--format", "ollama", "--out", "out")
    assert (outcome.code, "--format gguf" in outcome.err, Path("out").exists()) == (2, True, False)


def run_with_system_prompt(system):
    base = save_model_with(train_tokenizer(PRE_TOKENIZERS["qwen2"]), Path("base").absolute())
    return save_run(base, "run", recipe={"data": {"system": system}})


def test_the_runs_system_prompt_is_in_the_modelfile_and_adds_no_command_to_it():
    run = run_with_system_prompt("Be brief.")
    snugfit.export(run, "ollama", verify=False)
    assert '\nSYSTEM """Be brief."""\n' in Path("run/ollama/Modelfile").read_text()

    edit_json(run / "recipe.yaml", data={"system": 'Write """\nPARAMETER temperature 9'})
    snugfit.export(run, "ollama", verify=False)
    assert "\nPARAMETER temperature 9" not in Path("run/ollama/Modelfile").read_text()


@needs("ollama")
@pytest.mark.parametrize(
    "system", ['Say "größe".\n\tUse """docstrings""" and {{ .Prompt }}. ', '"Quoted"', 'End in """', 'A """\nB']
)
def test_ollama_uses_the_runs_system_prompt_unless_a_chat_has_its_own(ollama, system):
    snugfit.export(run_with_system_prompt(system), "ollama", verify=False)
    ollama.run("ollama", "create", "system", "-f", "run/ollama/Modelfile")
    for own, expected in (([], system), ([{"role": "system", "content": "Mine."}], "Mine.")):
        reply = ollama.ask("api/chat", model="system", stream=False, messages=own + CHAT[:1], _debug_render_only=True)
        assert reply["_debug_info"]["rendered_template"].startswith(f"<|im_start|>system\n{expected}<|im_end|>")
