"""Neither `train` nor `report` replaces a file that the user wrote."""

from pathlib import Path

import pytest
from runs import job, train

pytestmark = pytest.mark.usefixtures("unplanned")
MINE = '{"format": 1, "mine": true}'


@pytest.mark.parametrize(
    "name",
    ["report.html", "run.json", "vllm.log", "wandb.json", "samples/tasks-step-0.jsonl", "python-objects/a/b", ".lock"],
)
def test_training_refuses_a_folder_in_which_it_would_replace_something(name, tiny_model, cli):
    file = Path("run", name)
    file.parent.mkdir(parents=True)
    file.write_text(MINE)
    refused = cli("train", *job(tiny_model))
    assert refused.code == 2 and f"its {name.removesuffix('/a/b')} would be overwritten" in refused.err
    assert [path for path in Path("run").rglob("*") if path.is_file()] == [file] and file.read_text() == MINE


def test_files_that_the_user_puts_into_a_run_later_are_left_alone(tiny_model, cli):
    Path("run").mkdir()
    Path("run/notes.txt").write_text(MINE)
    assert cli("train", *job(tiny_model, "train.time_limit=0.001s")).code == 4
    Path("run/report.html").write_text(MINE)
    Path("run/adapter").mkdir()
    Path("run/adapter/mine.bin").write_text(MINE)
    assert "would replace it" in cli("train", *job(tiny_model)).err
    Path("run/adapter").rename("mine")
    assert cli("train", *job(tiny_model)).code == 0
    Path("run/run.json").write_text('{"mine": true}')
    assert cli("train", *job(tiny_model)).code == cli("export", "run").code == 2
    assert Path("run/report.html").read_text() == MINE and Path("run/run.json").read_text() == '{"mine": true}'


def test_a_report_replaces_only_a_report(tiny_model, cli):
    train(tiny_model, "train.steps=1")
    Path("index.html").write_text(MINE)
    assert cli("report", "run", "--out", "index.html").code == 2 and Path("index.html").read_text() == MINE
    assert [cli("report", "run", "--out", "new.html").code for _ in range(2)] == [0, 0]
