"""A command imports only what it needs, and tokens that are cached are found without loading the tokenizer."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants
from tiny import CHATML, write_jsonl

from snugfit import InputError
from snugfit.data import lazy_renderer

ROWS = [{"prompt": f"question {number}", "completion": "answer"} for number in range(3)]
RUN = Path(__file__).parents[1] / "released/format-1/sft/run"
_SCRIPT = """
import json, pathlib, sys
from snugfit.cli.main import main
code = main(sys.argv[1:])
pathlib.Path("modules.json").write_text(json.dumps(list(sys.modules)))
sys.exit(code)
"""


def in_new_process(*words):
    """What the command prints on its two streams, and the modules that it imports."""
    done = subprocess.run([sys.executable, "-c", _SCRIPT, *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return (done.stdout, done.stderr), set(json.loads(Path("modules.json").read_text()))


@pytest.fixture
def loads(monkeypatch):
    """Has an entry for each time that a tokenizer is loaded, which then prints a note."""
    calls, load = [], lazy_renderer.load_renderer

    def counted(location, say, **options):
        calls.append(location)
        say("A note from loading.")
        return load(location, say=say, **options)

    monkeypatch.setattr(lazy_renderer, "load_renderer", counted)
    return calls


def test_a_cached_prepare_prints_the_same_without_torch_or_transformers(cli, model_with):
    words = ["prepare", f"model={model_with('llama3_2')}", f"data.train={write_jsonl('rows.jsonl', ROWS)}"]
    fresh = cli(*words)
    printed, modules = in_new_process(*words)
    assert printed == (fresh.out, fresh.err) and "today's date" in fresh.err
    assert not modules & {"torch", "transformers", "tokenizers", "huggingface_hub", "chardet"}


@pytest.mark.parametrize(
    ("words", "unneeded"),
    [
        (["--help"], {"numpy", "pydantic"}),
        (["init", "data.train=rows.jsonl"], {"numpy", "chardet", "snugfit.data.logs", "snugfit.tasks.formats"}),
        (["tasks", Path(lazy_renderer.__file__).parent / "logs", "--out", "tasks.jsonl"], {"jinja2"}),
        (["report", RUN, "--out", "report.html"], {"chardet", "snugfit.data", "snugfit.tasks.formats"}),
    ],
)
def test_a_command_without_a_model_imports_no_more_than_it_needs(words, unneeded):
    write_jsonl("rows.jsonl", ROWS)
    assert not in_new_process(*words)[1] & {"torch", "transformers", "huggingface_hub", *unneeded}


def test_the_tokenizer_is_loaded_on_first_use_and_its_notes_are_printed_once(prepared, model_with, loads, capsys):
    model, chats = model_with(None), [{"messages": [{"role": role, "content": "x"} for role in ("user", "assistant")]}]
    fresh, said = prepared(chats, model), capsys.readouterr().err
    cached = prepared(chats, model)
    assert len(loads) == 1
    assert cached.renderer.fingerprint == fresh.renderer.fingerprint and cached.renderer.has_chat_template
    assert len(loads) == 2 and capsys.readouterr().err == said and said.count("A note from loading.") == 1


def test_whatever_loading_reads_is_noticed_when_it_changes(prepared, model_with, loads, monkeypatch):
    model, template = shutil.copytree(model_with(), Path("model")), Path("own.jinja")
    options = {"chat_template": str(template), "kwargs": {"mark": "a"}}

    def is_loaded_once_more():
        before = len(loads)
        return [prepared(ROWS, model, **options) and len(loads) - before for _ in range(2)] == [1, 1]

    for text in ("{{ mark }}", "{{ mark }}!"):
        template.write_text(text + CHATML)
        assert is_loaded_once_more()
    options["kwargs"] = {"mark": "b"}
    assert is_loaded_once_more()
    for end in (1, 2):
        (model / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
        assert is_loaded_once_more()
    monkeypatch.setattr(lazy_renderer, "_LIBRARIES", ("pytest",))  # as if the libraries had other versions
    assert is_loaded_once_more()
    for record in Path(".snugfit-cache/tokenizers").iterdir():
        record.write_text(record.read_text().replace("false", "true"))
    assert is_loaded_once_more()
    (model / "model.safetensors").write_text("other weights")
    assert not is_loaded_once_more()


def test_a_new_commit_of_a_hub_model_is_noticed(prepared, model_with, loads, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, fingerprints = tmp_path / "hub/models--some--model", set()
    (repository / "refs").mkdir(parents=True)
    for commit, template in (("1" * 40, CHATML), ("2" * 40, CHATML.replace("\n", " "))):
        snapshot = shutil.copytree(model_with(template), repository / "snapshots" / commit)
        (snapshot / "config.json").write_text('{"model_type": "llama"}')
        (repository / "refs/main").write_text(commit)
        fingerprints |= {prepared(ROWS, "some/model").fingerprint for _ in range(2)}
    assert len(fingerprints) == len(loads) == 2


def test_cached_tokens_are_never_paired_with_a_tokenizer_that_has_changed_since(prepared, model_with):
    model = shutil.copytree(model_with(), Path("model"))
    prepared(ROWS, model)
    cached = prepared(ROWS, model)
    (model / "chat_template.jinja").write_text(CHATML.replace("\n", " "))
    with pytest.raises(InputError, match="has changed since the data was prepared"):
        cached.renderer.decode([5])
