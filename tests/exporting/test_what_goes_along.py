"""The system prompt, the stop tokens and the context length of a run go with its export."""

from pathlib import Path

import gguf
import pytest
from exporting.programs import llama_server, needs
from exporting.test_ollama import REAL
from exporting.tuned import read_json, save_model_with, save_run, train_tokenizer
from oracle import make_learner
from tiny import CHATML, save_tiny_model
from transformers import AutoTokenizer

import snugfit
from snugfit.exporting.gguf_vocabulary import PRE_TOKENIZERS

SYSTEM = 'Answer in "SQL",\n\twith {{ größe }} {% and %} a \\ in it.'
QUESTION = [{"role": "user", "content": "Count the rows."}]
REFUSES_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system prompt') }}{% endif %}" + CHATML
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
BETWEEN_FILES = ["<|file_sep|>", "<|fim_pad|>", "<|repo_name|>"]


def run_of(template=CHATML, extra=(), context=1024, **recipe):
    tokenizer = train_tokenizer(PRE_TOKENIZERS["qwen2"], template=template, extra=extra)
    base = save_model_with(tokenizer, Path("base").absolute(), max_position_embeddings=context)
    return save_run(base, "run", recipe=recipe)


def prompt(folder, *system):
    chat = [*({"role": "system", "content": text} for text in system), *QUESTION]
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "qwen3_5_think"])
def test_the_trained_system_prompt_is_the_default_of_the_template(name):
    snugfit.export(run_of((REAL / f"{name}.jinja").read_text(), data={"system": SYSTEM}), out="out")
    assert prompt("out") == prompt("base", SYSTEM) != prompt("base")
    assert prompt("out", "Mine.") == prompt("base", "Mine.")
    assert snugfit.Client("out").renderer.prompt_ids(QUESTION) == AutoTokenizer.from_pretrained("out").encode(
        prompt("out"), add_special_tokens=False
    )


def test_a_template_that_refuses_a_system_prompt_gets_it_in_the_question():
    snugfit.export(run_of(REFUSES_SYSTEM, data={"system": "Be brief."}), out="out")
    assert "user\nBe brief.\n\nCount the rows." in prompt("out")


def test_a_key_in_the_system_prompt_is_redacted_as_it_was_in_training():
    key = "ghp_" + "a1B2c3D4e5F6g7H8i9J0kLmNoPqRsTuVwXyZ"
    snugfit.export(run_of(data={"system": f"Use {key} to log in."}), "ollama", "out", verify=False)
    assert not [path for path in Path("out").iterdir() if key.encode() in path.read_bytes()]
    assert "Use REDACTED to log in." in Path("out/Modelfile").read_text()


@needs("llama-server")
def test_llama_cpp_uses_the_trained_system_prompt(tmp_path):
    result = snugfit.export(run_of(data={"system": SYSTEM}), "gguf")
    with llama_server(result.path, tmp_path) as server:
        assert server.ask("apply-template", messages=QUESTION)["prompt"] == prompt("base", SYSTEM)
    assert result.verification.same_token_ids


@pytest.mark.parametrize(
    ("context", "recipe", "length"),
    [
        (32768, {"data": {"max_length": 20000}}, 20000),
        (32768, {"data": {"max_length": 9000}, "objective": {"name": "grpo", "max_new_tokens": 3000}}, 12000),
        (32768, {}, 8192),
        (1024, {}, 1024),
    ],
)
def test_ollama_is_told_the_trained_length(context, recipe, length):
    snugfit.export(run_of(context=context, **recipe), "ollama", "out", verify=False)
    assert f"PARAMETER num_ctx {length}" in Path("out/Modelfile").read_text().splitlines()


def test_every_format_stops_infilling_where_the_next_file_would_begin():
    run = run_of(extra=[*INFILL, *BETWEEN_FILES])
    ends = AutoTokenizer.from_pretrained("base").convert_tokens_to_ids(BETWEEN_FILES)
    snugfit.export(run, verify=False)
    assert set(ends) <= set(read_json("run/merged/generation_config.json")["eos_token_id"])

    snugfit.export(run, "ollama", verify=False)
    lines, fields = (
        Path("run/ollama/Modelfile").read_text().splitlines(),
        gguf.GGUFReader("run/ollama/model.gguf").fields,
    )
    assert {f'PARAMETER stop "{token}"' for token in BETWEEN_FILES} <= set(lines)
    assert [fields[f"tokenizer.ggml.fim_{role}_token_id"].contents() for role in ("sep", "pad", "rep")] == ends


@pytest.mark.parametrize(("family", "ignored"), [("glm4_moe_lite", "kv_b_proj"), ("qwen3_next", "shared_expert_gate")])
def test_the_default_targets_are_those_that_vllm_serves(family, ignored):
    def adapts_it(**tuning):
        model = make_learner(base, tuning=tuning).policy.model
        return any(f"{ignored}.lora_" in name for name, _ in model.named_parameters())

    base = save_tiny_model("base", family)
    assert not adapts_it() and adapts_it(targets="all-linear")


def test_ollama_keeps_a_system_prompt_that_the_models_own_template_refuses():
    snugfit.export(run_of(REFUSES_SYSTEM), "ollama", "out", verify=False)
    assert "{{ $.System }}" in Path("out/Modelfile").read_text()
