import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import runs
from launching.hosts import TOKEN, new_python, outputs, printed, run_all
from transformers import AutoModelForCausalLM

from snugfit.launching import session

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "qwen2.5-coder-7b-t4.ipynb"
EXAMPLE_WORDS = (
    "model=Qwen/Qwen2.5-Coder-7B-Instruct data.train=sahil2801/CodeAlpaca-20k data.sample=2000 data.max_length=1024 "
    "tuning.method=qlora hardware.gpu=t4 --on colab"
)


def code_of(path):
    cells = json.loads(Path(path).read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.slow
def test_colab_notebook_is_interrupted_and_resumes_on_a_new_machine(cli, tiny_model, tmp_path):
    def write(steps):
        words = runs.job(tiny_model, *steady, f"train.steps={steps}")
        assert cli("launch", *words, "--on", "colab", "--out", "out").code == 0

    # The run is far too long to end before the interrupt, and is shortened after it.
    steady = ["train.schedule=constant", "train.warmup=0"]
    write(10_000)
    python, run = new_python(tmp_path / "python"), tmp_path / "Drive/MyDrive/snugfit/runs/run"
    (tmp_path / "Drive/MyDrive").mkdir(parents=True)
    drive = {"HOST_DRIVE": tmp_path / "Drive"}

    first = run_all(
        "out/run.ipynb", python, tmp_path / "one", interrupt_at="step 1/", HOST_UPLOADS=tmp_path / "out", **drive
    )
    assert "Fits: " in printed(first) and "the most memory ran" in printed(first)
    assert "Using the secret HF_TOKEN" in printed(first) and TOKEN not in json.dumps(first)
    assert "Traceback" not in printed(first)
    assert runs.record(run)["status"] == "stopped"
    (saved,) = runs.checkpoints(run)

    write(steps := saved + 3)
    second = run_all("out/run.ipynb", python, tmp_path / "two", PIP_NO_DEPS=1, **drive)  # with nothing to upload
    assert f"Resuming from step {saved} of {steps}" in printed(second)
    (bar,) = [output.data["text/html"] for output in outputs(second) if "data" in output]
    assert f'value="{steps}" max="{steps}"' in bar
    runs.train(tiny_model, *steady, f"train.steps={steps}", output="unbroken")
    assert runs.losses(run) == pytest.approx(runs.losses("unbroken"), rel=1e-5)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "two/run-merged").config.model_type == "llama"


@pytest.mark.slow
def test_kaggle_notebook_reaches_its_time_limit_and_resumes_from_its_output(cli, tiny_model, tmp_path):
    def push(*more):
        words = runs.job(tiny_model, "train.steps=2", *more)
        assert cli("launch", *words, "--on", "kaggle", "--out", "out", "--user", "someone").code == 0
        return Path("out", json.loads(Path("out/kernel-metadata.json").read_text())["code_file"])

    python, notebook = new_python(tmp_path / "python"), push("train.time_limit=1s")
    shutil.copytree("out/snugfit-dataset", "one/input/datasets/someone/snugfit-run-files")
    first = run_all(notebook, python, tmp_path / "one/working", PIP_NO_DEPS=1)
    assert "saved at step 1 of 2" in printed(first) and "Skipped until training has finished" in printed(first)
    assert "Continuing without the secret HF_TOKEN" in printed(first)
    assert not any(output.output_type == "error" for output in outputs(first))

    shutil.copytree("out/snugfit-dataset", "two/input/snugfit-run-files")
    shutil.copytree("one/working", "two/input/notebooks/someone/snugfit-run")
    second = run_all(push(), python, tmp_path / "two/working", PIP_NO_DEPS=1)
    assert "Resuming from step 1 of 2" in printed(second)
    assert runs.record("two/working/runs/run")["status"] == "finished"
    assert Path("two/working/run-merged/config.json").is_file()


def test_kaggle_metadata_joins_the_notebook_to_its_private_data_set(cli, tiny_model):
    words = runs.job(tiny_model, "hardware.gpu=p100", output="My Run_" + "x" * 60)
    outcome = cli("launch", *words, "log.to=wandb", "--on", "kaggle", "--out", "out/my.ipynb", "--user", "someone")
    assert outcome.code == 0 and "Kaggle offers only t4" in outcome.err  # It has retired the P100.
    assert all(words in outcome.out for words in ("cannot attach", "HF_TOKEN", "WANDB_API_KEY", "Add-ons > Secrets"))
    kernel = json.loads(Path("out/kernel-metadata.json").read_text())
    data = json.loads(Path("out/snugfit-dataset/dataset-metadata.json").read_text())
    assert kernel["dataset_sources"] == [data["id"]] and kernel["id"] == f"someone/{kernel['title']}"
    assert 6 <= len(data["title"]) <= 50 and data["title"].startswith("snugfit-my-run-x")
    assert (kernel["code_file"], kernel["machine_shape"]) == ("my.ipynb", "NvidiaTeslaT4")
    assert kernel["is_private"] and kernel["enable_gpu"] and kernel["enable_internet"]


@pytest.mark.parametrize(("torch", "replaced_by"), [("2.11.0+cu128", []), ("2.9.0+cu126", ["torch>=2.11"])])
def test_torch_is_replaced_only_if_it_is_too_old_and_bubblewrap_is_installed(cli, monkeypatch, torch, replaced_by):
    words = ["model=a/b", "data.train=a/c", "--on", "kaggle", "--out", "nb.ipynb", "--git", "https://host.test/s@v1"]
    assert cli("launch", *words).code == 0
    commands = []

    def run(command, **_):
        commands.append(command)
        return SimpleNamespace(returncode=0, stdout="")

    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", run)
        patch.setattr(shutil, "which", lambda name: name != "bwrap")
        patch.setattr("importlib.metadata.version", lambda _: torch)
        exec(next(code for code in code_of("nb.ipynb") if "nvidia-smi" in code), {})
    *replacing, last = [command for command in commands if "install" in command]
    assert last[-2:] == ("snugfit[datasets,qlora] @ git+https://host.test/s@v1", f"torch=={torch}")
    assert [command[-1] for command in replacing] == [*replaced_by, "bubblewrap"]
    assert not Path("snugfit-dataset").exists()


@pytest.mark.parametrize("system", ['Say """this""" \\n $name', "It's a\nback\\slash, $5 \\", "é \u2028 {x}"])
def test_any_text_of_a_recipe_reaches_the_notebook(cli, system):
    Path("r.yaml").write_text(json.dumps({"model": "a/b", "data": {"train": "a/c", "system": system}}))
    assert cli("launch", "r.yaml", "--on", "colab").code == 0
    settings = {}
    exec(code_of("runs/r-colab/r.ipynb")[0], settings)
    Path("there.yaml").write_text(settings["RECIPE"], encoding="utf-8")
    assert session.load_recipe("there.yaml").data.system == system


def test_a_merge_without_room_moves_to_the_scratch_disk_and_is_pushed_from_there(monkeypatch, tmp_path):
    calls = []

    def command(words, secrets, allow=0):
        calls.append((*map(str, words), secrets))
        return 3 if tmp_path / "small" in words else 0

    monkeypatch.setattr(session, "_snugfit", command)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    hosted = session.Session(tmp_path / "run", "model: a/b\ntrain: {time_limit: 20h}", None, hours=11)
    hosted.take_secrets(lambda name: TOKEN)
    hosted.train()
    hosted.merge(tmp_path / "small")
    hosted.push("you/model")
    assert 9 * 3600 < int(calls[0][3].removeprefix("train.time_limit=")[:-1]) <= 11 * 3600
    assert calls[-1] == ("push", str(tmp_path / "snugfit/run/merged"), "you/model", {"HF_TOKEN": TOKEN})


def test_an_installed_snugfit_builds_the_same_wheel(cli, tmp_path):
    words = ["launch", "model=a/b", "data.train=a/c", "--on", "colab", "--out"]
    assert cli(*words, "first").code == 0
    (wheel,) = Path("first").glob("*.whl")
    shutil.unpack_archive(wheel, "installed", "zip")
    build = "import sys; sys.path.insert(0, 'installed'); "
    build += "from pathlib import Path; from snugfit.launching.upload import write_wheel; write_wheel(Path())"
    Path("installed/snugfit/only_installed.txt").write_text("here")
    subprocess.run([sys.executable, "-c", build], check=True, capture_output=True)
    shutil.unpack_archive(wheel.name, "again", "zip")
    first, second = (
        {path.relative_to(top): path.read_bytes() for path in Path(top).rglob("*.*") if path.suffix in (".py", ".txt")}
        for top in ("installed", "again")
    )
    assert first == second and Path("snugfit/launching/session.py") in second


def test_a_notebook_of_the_users_own_is_not_replaced(cli):
    Path("mine.ipynb").write_text('{"metadata": {}}')
    outcome = cli("launch", "model=a/b", "data.train=a/c", "--on", "colab", "--out", "mine.ipynb")
    assert outcome.code == 2 and "did not write it" in outcome.err


def test_the_example_is_what_launch_writes(cli):
    assert cli("launch", *EXAMPLE_WORDS.split(), "--out", "example.ipynb").code == 0
    again = f"snugfit launch {EXAMPLE_WORDS} --out /tmp/{EXAMPLE.name}"
    assert EXAMPLE.read_text() == Path("example.ipynb").read_text(), f"Write it again, and copy it: {again}"
