import json
import subprocess
import sys
from pathlib import Path

import pytest

from snugfit import InputError, load_recipe
from snugfit.recipe.units import parse_duration, parse_size


def recipe_file(text, name="recipe.yaml", encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(f"model: org/name\n{text}", encoding=encoding)
    return name


@pytest.mark.parametrize(("text", "value"), [("1e-4", 1e-4), ("2E-5", 2e-5), ('"1e-4"', 1e-4), ("0", 0)])
def test_exponents_are_numbers(text, value):
    assert load_recipe(recipe_file(f"train:\n  learning_rate: {text}")).train.learning_rate == value
    assert load_recipe(overrides=["model=m", f"train.learning_rate={text}"]).train.learning_rate == value


@pytest.mark.parametrize("text", ["nan", ".nan", ".inf", "-1", "fast", "true", "[1]"])
def test_what_is_no_learning_rate_is_refused(text):
    with pytest.raises(InputError, match=r"recipe.yaml: `train.learning_rate`"):
        load_recipe(recipe_file(f"train:\n  learning_rate: {text}"))
    with pytest.raises(InputError, match=r"Override: `train.learning_rate`"):
        load_recipe(overrides=["model=m", f"train.learning_rate={text}"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("train:\n  learnig_rate: 1", ["train.learnig_rate", "`train.learning_rate`"]),
        ("data:\n  rank: 8", ["data.rank", "`tuning.rank`"]),
        ("epochs: 2", ["`train.epochs`"]),
        ("trian:\n  epochs: 2", ["`train.epochs`"]),
        ("train:\n  lr: 1", ["`train.learning_rate`"]),
        ("train:\n  epochs: 1\n  epochs: 2", ["line 4", "`epochs` is given twice"]),
        ("train:\n  epochs: 1\ntrain.epochs: 2", ["`train.epochs` is given twice"]),
        ("objective:\n  name: sft\n  group_size: 8", ["objective.group_size"]),
        ("train: 3", ["`train` is a section"]),
        ("train:\n\tepochs: 1", ["line 3", "Indent with spaces"]),
        ("train:\n  steps: 5\n  tokens: 9", ["Keep one"]),
        ("data:\n  split: [0.5, 0.1, 0.1]", ["add up to 1"]),
        ("hardware:\n  memory: 15", ["hardware.memory", "15GB"]),
        ("train:\n  time_limit: 11", ["train.time_limit", "11h"]),
        ("tuning:\n  method: LoRa!", ["'lora'"]),
    ],
)
def test_a_mistake_is_named_with_its_remedy(text, words, cli):
    outcome = cli("train", recipe_file(text), "--json")
    assert outcome.code == outcome.json["error"]["code"] == 2
    assert [word for word in words if word not in outcome.json["error"]["message"]] == []
    assert "Traceback" not in outcome.err


def test_an_override_always_wins():
    path = recipe_file("tuning: {rank: 4, dropout: 0.1}\ntrain: {steps: 100}\nmodel_overrides: {a: {b: 1, c: 2}}")
    recipe = load_recipe(path, ["tuning.rank=2", "tuning.rank=8", "train.epochs=3", "model_overrides.a.b=5"])
    assert (recipe.tuning.rank, recipe.tuning.dropout) == (8, 0.1)
    assert (recipe.train.epochs, recipe.train.steps) == (3, None)
    assert recipe.model_overrides == {"a": {"b": 5, "c": 2}}
    assert load_recipe(path, {"train.tokens": "1e6"}).train.tokens == 10**6


def test_templates_and_globs_need_no_quotes_in_an_override(tmp_path):
    words = ["model=m", "data.prompt=Convert: #\\n{code}", "data.completion={answer}", "data.train=*.jsonl"]
    data = load_recipe(overrides=words).data
    assert (data.prompt, data.completion, data.train) == ("Convert: #\n{code}", "{answer}", f"{tmp_path}/*.jsonl")


def test_an_override_may_be_longer_than_a_file_name(cli):
    system = "You write Python. " * 20
    assert cli("init", f"data.system={system}").code == 0
    assert load_recipe("recipe.yaml").data.system == system


def test_paths_are_relative_to_where_they_were_written(tmp_path):
    path = recipe_file("data: {train: [a.jsonl, org/set]}", "sub/mine.yaml")
    recipe = load_recipe(path, ["data.validation=b.jsonl"])
    assert recipe.data.train == (f"{tmp_path}/sub/a.jsonl", "org/set")
    assert recipe.data.validation == f"{tmp_path}/b.jsonl"
    assert (recipe.model, recipe.output) == ("org/name", f"{tmp_path}/sub/runs/mine")
    assert load_recipe(overrides=["model=org/name"]).output == f"{tmp_path}/runs/name"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(encoding):
    assert load_recipe(recipe_file("data:\r\n  system: é\r\n", encoding=encoding)).data.system == "é"


def test_units():
    assert [parse_size(size) for size in ("15GB", "14.5 GiB", "900mib", 0)] == [15e9, 14.5 * 2**30, 900 * 2**20, 0]
    assert [parse_duration(time) for time in ("11h", "1h30m", "90 s")] == [39600, 5400, 90]


def test_init_writes_what_it_was_given_and_overwrites_nothing(cli):
    words = ["model=org/name", "data.train=rows.csv", "data.prompt=a: {b}\\n", "train.learning_rate=1e-5"]
    assert cli("init", "sub/mine.yaml", *words, "tuning.targets=[q_proj]").code == 0
    written, given = load_recipe("sub/mine.yaml"), load_recipe(overrides=[*words, "tuning.targets=[q_proj]"])
    assert written.replace({"output": "x"}) == given.replace({"output": "x"})
    assert cli("init", "sub/mine.yaml").code == 2
    assert cli("init", "train.epoch=2").code == 2
    assert not Path("recipe.yaml").exists()


def test_a_wrong_flag_is_bad_input_in_json_too(cli):
    assert cli("train", "--dryrun", "--json").json["error"]["code"] == 2


def test_help_and_recipes_do_not_import_torch():
    code = (
        "import sys, json, snugfit; from snugfit.cli.main import main; main(['--help']); main(['init']);"
        "snugfit.load_recipe('recipe.yaml'); print(json.dumps(sorted(sys.modules)))"
    )
    modules = json.loads(subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1])
    assert not {"torch", "transformers"} & set(modules)
