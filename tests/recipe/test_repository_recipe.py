"""`snugfit init` on a repository."""

from pathlib import Path

import pytest
from repositories import commit, everything_in, program, write

from snugfit import load_recipe


def test_a_repository_gets_a_base_model_and_batches_that_suit_its_size(cli):
    write({"a.py": program("a")})
    assert "snugfit export runs/repo --format gguf" in cli("init", "repo").out
    small = load_recipe("recipe.yaml")
    assert (small.model, small.data.train) == ("Qwen/Qwen2.5-Coder-1.5B", str(Path("repo").absolute()))
    assert (small.data.rows, small.train.batch_size) == ("auto", 2)

    write({f"m{n}.py": program(f"m{n}", 1100) for n in range(200)})
    assert cli("init", "large.yaml", "data.train=./repo", "model=my/model").code == 0
    large = load_recipe("large.yaml")
    assert (large.model, large.train.batch_size) == ("my/model", 4)
    assert (large.train.epochs, large.tuning.alpha) == (1, "auto")


@pytest.mark.parametrize(
    ("choice", "epochs", "alpha"),
    [
        ("seed=1", 2, 128),
        ("train.epochs=3", 3, 128),
        ("train.steps=5", 1, 128),
        ("train.tokens=5000", 1, 128),
        ("tuning.alpha=8", 2, 8),
        ("tuning.rank=4", 2, "auto"),
        ("train.learning_rate=1e-4", 2, "auto"),
        ("tuning.method=full", 2, "auto"),
        ("data.rows=next_edit", 1, "auto"),
    ],
)
def test_little_code_gets_a_second_pass_and_larger_steps_where_the_user_has_not_chosen(cli, choice, epochs, alpha):
    commit({"a.py": program("a")})
    assert not cli("init", "repo", choice).err
    recipe = load_recipe("recipe.yaml")
    assert (recipe.train.epochs, recipe.tuning.alpha) == (epochs, alpha)


def test_nothing_is_written_into_the_repository(cli, monkeypatch):
    commit({"src/a.py": program("a")})
    top, untouched = Path("repo").absolute(), everything_in(Path("repo").absolute())
    monkeypatch.chdir("repo/src")
    recipe = load_recipe(cli("init", "..", "data.rows=next_edit", "--json").json["recipe"])
    assert Path(recipe.output) == top.with_name("repo-tuning") / "runs" / "repo-edits"
    assert recipe.data.rows == "next_edit" and everything_in(top) == untouched


def test_a_folder_of_rows_gets_the_usual_recipe(cli):
    write({"train.jsonl": '{"prompt": "a", "completion": "b"}\n'})
    assert cli("init", "data.train=./repo").code == 0
    assert load_recipe("recipe.yaml").model.endswith("Instruct")


def test_setting_fim_asks_for_plain_text():
    assert load_recipe(None, ["model=a/b", "data.fim=0"]).data.rows == "text"
