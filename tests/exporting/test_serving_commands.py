"""The commands that `export` prints to serve its result."""

import shlex
from pathlib import Path

import pytest
from exporting.tuned import edit_json, save_run
from tiny import save_tiny_model

import snugfit


def commands(run, **options):
    served = snugfit.export(run, verify=False, **options).serve
    return [shlex.split(command) for advice in served for command in advice.commands]


def value(command, option):
    return command[command.index(option) + 1] if option in command else None


def test_each_format_prints_its_server(tiny_model, cli):
    save_run(tiny_model, Path("My Run"))
    assert "\n  vllm serve 'My Run/merged' --served-model-name my-run --host 127.0.0.1" in cli("export", "My Run").out
    assert len(commands("My Run")) == 1  # Without a card, LoRA gets no second command.
    assert commands("My Run", format="gguf")[0][:6] == [
        "llama-server",
        "--model",
        "My Run/model.gguf",
        "--alias",
        "my-run",
        "--jinja",
    ]
    assert commands("My Run", format="gguf", out="folder")[0][2] == "folder/model.gguf"
    create, run = commands("My Run", format="ollama")
    assert create == ["ollama", "create", "my-run", "-f", "My Run/ollama/Modelfile"] and run == [
        "ollama",
        "run",
        "my-run",
    ]


@pytest.mark.parametrize(("rank", "flag"), [(16, None), (24, "32")])
def test_a_model_that_is_too_large_for_its_card_is_served_in_4_bits_with_its_adapter(tiny_model, rank, flag):
    save_run(tiny_model, Path("run"), rank=rank)
    edit_json(Path("run/run.json"), plan={"gpu": "t4"})
    (merged,) = commands("run", dtype="bf16")
    assert value(merged, "--dtype") == "half"

    edit_json(Path("run/run.json"), plan={"gpu": "a small card", "available_bytes": 2**30})
    _, small = commands("run")
    adapter = str(Path("run/adapter").absolute())
    assert small[:3] == ["vllm", "serve", str(tiny_model)] and value(small, "--quantization") == "bitsandbytes"
    assert (value(small, "--lora-modules"), value(small, "--tokenizer")) == (f"run={adapter}", adapter)
    assert "--enable-lora" in small and value(small, "--max-lora-rank") == flag


def test_an_adapter_that_vllm_cannot_load_is_not_offered_to_it(tiny_model, cli):
    save_run(tiny_model, Path("run"), use_dora=True)
    edit_json(Path("run/run.json"), plan={"gpu": "a small card", "available_bytes": 2**30})
    _, smaller = commands("run")
    assert smaller[:2] == ["snugfit", "export"] and value(smaller, "--dtype") == "q4_k_m"


def test_an_adapter_that_vllm_would_partly_ignore_is_not_offered_to_it():
    save_run(save_tiny_model("base", "glm4_moe_lite").resolve(), Path("run"), targets=["kv_b_proj", "o_proj"])
    edit_json(Path("run/run.json"), plan={"gpu": "a small card", "available_bytes": 2**30})
    assert commands("run")[1][:2] == ["snugfit", "export"]


def test_an_adapter_is_served_with_the_template_that_has_its_system_prompt(tiny_model):
    save_run(tiny_model, Path("run"), recipe={"data": {"system": "Be brief."}})
    edit_json(Path("run/run.json"), plan={"gpu": "a small card", "available_bytes": 2**30})
    assert "Be brief." in Path(value(commands("run")[1], "--chat-template")).read_text()
