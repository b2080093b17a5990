"""`snugfit tasks`, and its gaps in evaluation, decontamination and training with rewards."""

import json
import shutil
from pathlib import Path

import pytest
import runs
from stand_in_server import serving
from tiny import read_jsonl, save_tiny_model, tiny_tokenizer, write_jsonl

import snugfit
from snugfit.launching.portable_recipe import make_portable
from snugfit.tasks.grading import Grader
from snugfit.tasks.grading import tests_check as check_by_tests

MODULE = '''"""Module {n} has a docstring, whose words are not code."""


def scaled_{n}(values, factor):
    """Scale each value."""
    # A comment, which is no place for a gap.
    result = [value * factor + {n} for value in values]
    return sorted(result, reverse=factor < {n})


class Box{n}:
    @staticmethod
    def untested(width, height):
        area = width * height * {n}
        return max(area, width + height)

    @staticmethod
    def unchecked(width, height):
        area = width * height - {n}
        print(area, width, height)
'''
RUST = (
    "// Sums the items of a slice.\nfn total(items: &[u32]) -> u32 {\n    let sum = items.iter().sum();\n    sum\n}\n"
)
GAP = {"task_id": "gap", "prompt": "x = 1\nreturn", "suffix": "\ny = 2\n", "reference": " x + 1", "check": "exact"}
INFILL_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


@pytest.fixture
def repo(_own_folders):
    files = {f"src/pkg/m{n}.py": MODULE.format(n=n) for n in range(6)} | {
        "lib.rs": RUST,
        "README.md": "A few plain words.\n" * 9,
    }
    files["tests/test_m.py"] = (
        "from pkg.m1 import *\ndef test_a():\n    assert scaled_1([1], 2) == [3]\n    Box1.unchecked(1, 2)\n"
    )
    for name, text in files.items():
        Path("repo", name).parent.mkdir(parents=True, exist_ok=True)
        Path("repo", name).write_text(text, newline="\r\n" if "m2" in name else None)
    return Path("repo")


def scored(cli, rows, answer):
    write_jsonl("samples.jsonl", [{"task_id": row["task_id"], "completion": answer(row)} for row in rows])
    return cli("eval", "--tasks", "tasks.jsonl", "--samples", "samples.jsonl", "--json").json


def test_gaps_are_cut_from_code_in_any_language(repo, cli):
    made = cli("tasks", repo, "--out", "tasks.jsonl", "--json").json
    rows = read_jsonl("tasks.jsonl")
    assert made["tasks"] == len(rows) and {row["language"] for row in rows} == {"python", "rust"}
    assert {row["task_id"].split(":")[2] for row in rows} == {"line", "lines", "block"}
    for row in rows:
        assert row["prompt"] + row["reference"] + row["suffix"] == (repo / row["task_id"].split(":")[0]).read_text()
        assert "comment" not in row["reference"] and "docstring" not in row["reference"]
    assert scored(cli, rows, lambda row: row["reference"])["pass_at"] == {"1": 1}
    nearly = scored(cli, rows, lambda row: row["reference"] + "?")
    assert nearly["pass_at"] == {"1": 0} and 0.8 < nearly["edit_similarity"] < 1
    assert cli("tasks", repo, "--out", "tasks.jsonl", "--count", 3, "--json").json["tasks"] == 3


@pytest.mark.usefixtures("unplanned")
def test_a_runs_tasks_come_only_from_files_that_it_held_out(repo, cli, tiny_model):
    runs.train(tiny_model, "data.train=repo", "data.split=[0.6,0.4,0]", "train.steps=1")
    held_out = [Path(path) for path in json.loads(Path("run/manifest.json").read_text())["held_out_files"]]
    prepared = snugfit.prepare(snugfit.load_recipe("run/recipe.yaml"))
    trained = "".join(prepared.renderer.decode(row[0].input_ids) for row in prepared.train)
    modules = {path.name for path in repo.glob("src/pkg/*.py") if f"scaled_{path.stem[1]}(values" not in trained}
    assert modules and modules == {path.name for path in held_out if path.parent.name == "pkg"}

    manifest = Path("run/manifest.json").rename("manifest.json")
    assert cli("tasks", repo, "--run", "run", "--out", "tasks.jsonl").code == 0
    (repo / "added.py").write_text("def added(values):\n    return sorted(values)[-1] + len(values)\n" * 3)
    assert "no longer gives the run's split" in cli("tasks", repo, "--run", "run", "--out", "tasks.jsonl").err
    manifest.rename("run/manifest.json")

    shutil.move(repo, "moved")
    assert cli("tasks", "moved", "--run", "run", "--out", "tasks.jsonl").code == 0
    sources = {Path(row["task_id"].split(":")[0]).name for row in read_jsonl("tasks.jsonl")}
    assert modules <= sources <= {path.name for path in held_out}


@pytest.mark.slow
def test_a_function_is_kept_only_if_the_projects_tests_depend_on_its_body(repo, cli, tiny_model):
    assert cli("tasks", repo, "--kind", "function", "--out", "tasks.jsonl").code == 0
    (row,) = read_jsonl("tasks.jsonl")
    assert row["task_id"] == "src/pkg/m1.py:4:scaled_1" and row["prompt"].endswith('"""Scale each value."""')
    shutil.rmtree(repo)
    assert scored(cli, [row], lambda _: "    return [3]")["pass_at"] == {"1": 1}
    assert "assert [2] == [3]" in scored(cli, [row], lambda _: "    return [2]")["results"][0]["feedback"]
    sent = make_portable(snugfit.load_recipe(overrides={"model": str(tiny_model), "eval.tasks": ["tasks.jsonl"]})).files
    assert f"inputs/eval.tasks.1/{row['repository']}/tests/test_m.py" in sent


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent", "--out", "t.jsonl"], "There is no folder"),
        (["repo", "--out", "repo/lib.rs"], "is left alone"),
        (["repo", "--out", "t.jsonl", "--run", "repo"], "is not a run folder"),
        (["repo/tests", "--out", "t.jsonl", "--kind", "function"], "No module named 'pkg'"),
    ],
)
def test_bad_input_is_refused(repo, cli, words, message):
    outcome = cli("tasks", *words)
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err


def test_a_task_file_that_the_user_wrote_or_edited_is_left_alone(repo, cli):
    assert cli("tasks", repo, "--out", "made.jsonl", "--count", 2).code == 0
    for file in (write_jsonl("made.jsonl", read_jsonl("made.jsonl")[:1]), write_jsonl("own.jsonl", [GAP])):
        before = Path(file).read_text()
        assert (cli("tasks", repo, "--out", file).code, Path(file).read_text()) == (2, before)


def test_a_server_infills_a_gap_or_continues_its_prefix(cli):
    write_jsonl("tasks.jsonl", [GAP])
    with serving(lambda body: " x + 1" if "suffix" in body else " x + 1\nprint(x)") as server:
        for raw, suffix in ([], GAP["suffix"]), (["--raw"], None):
            result = cli("eval", "ollama:m", "--base-url", server.url, "--tasks", "tasks.jsonl", *raw, "--json").json
            assert result["pass_at"] == {"1": 1}
            assert (server.requests[-1]["prompt"], server.requests[-1].get("suffix")) == (GAP["prompt"], suffix)


def test_a_difference_in_similarity_has_its_own_p_value(cli):
    write_jsonl("tasks.jsonl", [GAP | {"task_id": n} for n in range(6)])
    for name, text in ("near", "x + 2"), ("far", "y - 2"):
        write_jsonl(name, [{"task_id": n, "completion": text} for n in range(6)])
    result = cli("eval", "--tasks", "tasks.jsonl", "--samples", "near", "--against", "far", "--json").json
    assert (result["edit_similarity"], result["against"]["edit_similarity"]) == pytest.approx((0.8, 0.4))
    assert (result["against"]["p_value"], result["against"]["similarity_p_value"]) == (1, 2 / 2**6)


def test_a_file_that_holds_a_gaps_answer_is_not_trained_on(repo, cli, tiny_model):
    cli("tasks", repo, "--out", "tasks.jsonl")
    write_jsonl("tasks.jsonl", [row for row in read_jsonl("tasks.jsonl") if row["language"] == "rust"])
    counts = cli(
        "prepare", f"model={tiny_model}", "data.train=repo", "data.decontaminate=[tasks.jsonl]", "--json"
    ).json["counts"]
    assert counts["after_dedup"] - counts["after_decontamination"] == 1


@pytest.mark.parametrize("can_infill", [False, True])
def test_training_asks_for_a_gap_as_evaluation_does(can_infill, tmp_path):
    model, tokenizer = save_tiny_model(tmp_path / "model"), tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": INFILL_TOKENS * can_infill})
    tokenizer.save_pretrained(model)
    keys = {"model": str(model), "objective.name": "grpo", "data.train": str(write_jsonl("tasks.jsonl", [GAP]))}
    train = snugfit.prepare(snugfit.load_recipe(overrides=keys)).train
    infill = "<|fim_prefix|>{prompt}<|fim_suffix|>{suffix}<|fim_middle|>"
    assert tokenizer.decode(train[0][0].input_ids) == (infill if can_infill else "{prompt}").format(**GAP)
    with Grader() as grader:
        check = check_by_tests(grader, can_infill=can_infill)
        rewards = [check(answer, answer, train.question(0))(10)[0] for answer in (" x + 1", " x + 1\nmore", " x")]
    assert rewards == [1, not can_infill, 0]


@pytest.mark.slow
@pytest.mark.usefixtures("unplanned")
@pytest.mark.parametrize("objective", ["grpo", "sdpo"])
def test_every_kind_of_task_can_be_trained_and_scored_on(tiny_model, objective):
    Path("judge.py").write_text("def odd(completion):\n    return len(completion) % 2 == 1, 'Write one more.'\n")
    rows = [
        GAP,
        {"language": "bash", "tests": '[ "$(f)" = 1 ]'},
        {"language": "sql", "setup": "CREATE TABLE t (n); INSERT INTO t VALUES (1)", "reference": "SELECT n FROM t"},
        {"command": "grep -q e a.txt", "answer_file": "a.txt"},
        {"check": "judge.py:odd"},
    ]
    rows = [{"task_id": n, "prompt": f"task {n}"} | row for n, row in enumerate(rows)]
    write_jsonl("tasks.jsonl", [row | {"prompt": f"held_out = {row['task_id']}\nreturn"} for row in rows])
    keys = [f"objective.name={objective}", "objective.max_new_tokens=8", "train.batch_size=5", "train.steps=1"]
    runs.train(tiny_model, *keys, "data.split=[1,0,0]", "eval.tasks=[tasks.jsonl]", "eval.max_new_tokens=8", rows=rows)
    assert 0 < runs.steps()[0]["reward"] < 1
    assert len(read_jsonl(next(Path("run").rglob("tasks-step-1.jsonl")))) == len(rows)
