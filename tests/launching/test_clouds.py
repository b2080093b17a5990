"""No provider is contacted: the real libraries read the definitions, and stand-ins play the rented machine."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

os.environ["MODAL_CONFIG_PATH"] = os.devnull  # which the import would otherwise look for in the home folder

import modal
import pytest
import runs
from launching.hosts import NO_COLLECTING
from launching.loopback import only_loopback
from modal.types import FileEntry, FileEntryType

from snugfit.launching import cloud_job, on_modal, on_skypilot
from snugfit.planning.cards import find_card
from snugfit.recipe.yaml_text import dump_yaml, read_yaml

SKYPILOT = Path(__file__).resolve().parents[2] / ".tools/skypilot/bin/python"
TOKEN = "hf_standin"
_PLANS = {}


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.setattr("typer.get_app_dir", lambda name: tmp_path / "me" / name)
    monkeypatch.setattr("huggingface_hub.get_token", lambda: TOKEN)
    with only_loopback():
        yield


def upload(folder):
    """A fresh folder with the job. This machine has no card, so the recipe's is changed there, and nothing else."""
    shutil.rmtree("machine", ignore_errors=True)
    job = Path(shutil.copytree(folder, "machine/sky_workdir")).absolute()
    recipe = read_yaml(job / "recipe.yaml")
    assert find_card(recipe["hardware"]["gpu"])
    (job / "recipe.yaml").write_text(dump_yaml(recipe | {"hardware": {"gpu": "cpu"}}))
    return job


def act_as_machine(monkeypatch, tmp_path):
    (tmp_path / "tmp").mkdir(exist_ok=True)
    (tmp_path / "tmp/sitecustomize.py").write_text(NO_COLLECTING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "tmp"), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def planned_once(monkeypatch):
    """Reuse the plan for the same hardware and provider, because these tests launch the same tiny job many times."""
    plan_for = cloud_job.plan_for

    def remembered(recipe, provider):
        if (key := (recipe.hardware, tuple(provider.cards))) not in _PLANS:
            _PLANS[key] = plan_for(recipe, provider)
        return _PLANS[key]

    monkeypatch.setattr(cloud_job, "plan_for", remembered)


@pytest.fixture
def sky(monkeypatch, tmp_path, planned_once):
    """Stands in for the programs `sky` and `rsync`. `sky.job` is what the machine does."""
    act_as_machine(monkeypatch, tmp_path)
    store = tmp_path / "store"

    def run_task(task):
        command = task["run"].replace(" /snugfit ", f" {store} ")
        return subprocess.run(["bash", "-c", command], cwd=upload(task["workdir"])).returncode and 100

    def call(command, env, **_):
        words = list(map(str, command))
        if words[0] == "sky":
            state.commands.append(words[1:])
            state.environment = env
            return state.job(read_yaml(Path(words[-1]))) if words[1] == "launch" else state.volume_code
        source = Path("machine", words[-2].partition(":")[2].replace("/snugfit", str(store)))
        if not source.exists():
            return 23
        skipped = shutil.ignore_patterns(*(word.partition("=")[2].lstrip("/") for word in words if "--exclude" in word))
        if source.is_dir():
            shutil.copytree(source, words[-1], ignore=skipped, dirs_exist_ok=True)
        else:
            shutil.copy(source, words[-1])
        return 0

    def start(command, **_):
        return SimpleNamespace(wait=lambda: call(command, state.environment) or state.down_code)

    def list_storage(command, **_):
        state.listings.append(command[1:])
        rows = "".join(f"{name}  2 days ago  READY\n" for name in state.stored or [])
        return SimpleNamespace(returncode=int(state.stored is None), stdout=f"NAME  UPDATED  STATUS\n{rows}")

    state = SimpleNamespace(commands=[], listings=[], stored=[], environment={}, job=run_task)
    state.down_code = state.volume_code = 0
    programs = SimpleNamespace(call=call, run=list_storage, Popen=start, DEVNULL=None, PIPE=None)
    monkeypatch.setattr(on_skypilot, "subprocess", programs)
    monkeypatch.setattr(on_skypilot.SkyPilot, "check_installed", lambda _: None)
    return state


def job(model, *more):
    return ["launch", *runs.job(model, "train.steps=2", "hardware.gpu=l4"), *more]


def holds_token(folder):
    return any(TOKEN.encode() in path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.slow
def test_runpod_job_stops_at_its_limit_resumes_on_a_new_machine_and_comes_home(cli, sky, tiny_model):
    stopped = cli(*job(tiny_model, "train.time_limit=1s", "--on", "runpod", "--yes"))
    assert stopped.code == 4 and "saved at step 1 of 2" in stopped.err and "sky volumes delete" in stopped.err
    assert runs.record()["status"] == "stopped"

    finished = cli(*job(tiny_model, "--on", "runpod", "--yes", "--json"))
    assert finished.code == 0 and finished.json["trained"]["result"] == str(Path("run/adapter").absolute())
    assert [words[0] for words in sky.commands] == ["volumes", "launch", "down"] * 2
    assert sky.commands[2] == sky.commands[5]  # the same name, and so the same volume
    assert not Path("run/checkpoints").exists() and runs.checkpoints("store/run")
    assert TOKEN not in str(sky.commands) + finished.err and not holds_token("run-runpod")

    runs.train(tiny_model, "train.steps=2", output="here")
    assert runs.losses() == pytest.approx(runs.losses("here"), rel=1e-5)
    for folder in ("machine", "store", "tmp"):
        shutil.rmtree(folder)
    assert cli("generate", "run", "add", "--max-new-tokens", "2").code == 0


def test_the_result_of_another_run_is_not_replaced(cli, sky, tiny_model, unplanned):
    def train_anew(task):
        shutil.rmtree("store", ignore_errors=True)
        trained = runs.train(tiny_model, "train.steps=2", output="store/run")
        (upload(task["workdir"]) / "outcome.json").write_text(json.dumps(asdict(trained)))

    sky.job, words = train_anew, job(tiny_model, "--on", "runpod", "--yes")
    assert cli(*words).code == 0
    first, again = runs.steps(), cli(*words)
    assert again.code == 2 and "For now they are in" in again.err
    assert runs.steps() == first and runs.weights("run-runpod/snugfit-results")
    rented = len(sky.commands)
    assert cli(*words, "--infra", "runpod/US/US-KS-2").code == 2 and len(sky.commands) == rented


@pytest.mark.slow
@pytest.mark.skipif(not SKYPILOT.exists(), reason="SkyPilot is not installed in .tools/skypilot")
def test_skypilot_accepts_the_definitions_and_the_commands(cli, sky, tiny_model, tmp_path):
    sky.job = lambda task: 100
    cli(*job(tiny_model, "hardware.gpu=h100", "hardware.count=2", "--on", "runpod", "--yes"))
    cli(*job(tiny_model, "--on", "skypilot", "--infra", "aws", "--yes"))
    name = sky.commands[2][-1]
    offline = {"HOME": str(tmp_path), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    answer = subprocess.run(
        [SKYPILOT, Path(__file__).with_name("ask_skypilot.py")],
        input=json.dumps(sky.commands + sky.listings),
        env=offline | {"HF_TOKEN": sky.environment["HF_TOKEN"]},
        capture_output=True,
        text=True,
    )
    assert answer.returncode == 0, answer.stderr
    answer = json.loads(answer.stdout)
    volume, runpod, down, aws, _, *listings = answer["read"]
    assert listings == ["volumes_ls", "storage_ls"]
    assert runpod["zone"] == "EU-RO-1" and runpod["zone"] in answer["runpod_zones"][runpod["region"]]
    assert volume == {"name": name, "zone": runpod["zone"], "size": "10", "yes": True}
    assert down == {"clusters": [name], "yes": True}
    assert (runpod["cluster"], runpod["cloud"], runpod["volumes"]) == (name, "RunPod", {"/snugfit": name})
    assert runpod["accelerators"] in ("H100-SXM:2", {"H100-SXM": 2})
    assert (aws["cloud"], aws["buckets"]) == ("AWS", {"/snugfit": ["MOUNT_CACHED", True]})
    assert all(task["releases_itself"] and task["secrets"] == {"HF_TOKEN": TOKEN} for task in (runpod, aws))
    for ours, theirs in on_skypilot.RUNPOD_CARDS.items():
        assert find_card(answer["runpod_cards"][theirs]).name == ours


@pytest.mark.parametrize(("ending", "code"), [("failure", 1), ("SIGINT", 4), ("SIGTERM", 4), ("bug", 1)])
def test_the_machine_is_always_released(cli, sky, tiny_model, ending, code):
    def end(task):
        assert sky.environment["HF_TOKEN"] == TOKEN
        if ending.startswith("SIG"):
            signal.raise_signal(signal.Signals[ending])
        return {"failure": 100}[ending]

    sky.job, sky.down_code = end, int(ending == "failure")
    outcome = cli(*job(tiny_model, "--on", "runpod", "--yes"))
    assert outcome.code == code and sky.commands[-1][0] == "down"
    assert ("MAY STILL BE RUNNING" in outcome.err) == (ending == "failure")
    assert "AssertionError" not in outcome.err and not Path("run").exists()


def test_a_data_centre_without_volumes_is_named_with_others_that_have_them(cli, sky, tiny_model):
    sky.volume_code = 1
    outcome = cli(*job(tiny_model, "--on", "runpod", "--infra", "runpod/CA/CA-MTL-1", "--yes"))
    assert outcome.code == 1 and [words[0] for words in sky.commands] == ["volumes"]
    assert "created in runpod/CA/CA-MTL-1" in outcome.err and "--infra, such as runpod/RO/EU-RO-1" in outcome.err


def name_without_id(place):
    """What snugfit 0.1 called the job whose `output` is `run`."""
    return "snugfit-run-" + hashlib.sha256(f"{place} {Path('run').absolute()}".encode()).hexdigest()[:8]


def test_a_bucket_is_its_users_own_and_one_from_the_first_release_is_found(cli, sky, tiny_model, monkeypatch, tmp_path):
    def bucket(user, *more):
        monkeypatch.setattr("typer.get_app_dir", lambda name: tmp_path / user / name)
        cli(*job(tiny_model, "--on", "skypilot", "--infra", "aws", "--yes", *more))
        return read_yaml(Path("run-skypilot/sky-task.yaml"))["file_mounts"]["/snugfit"]["name"]

    sky.job, earlier = lambda task: 100, name_without_id("aws")
    assert bucket("one") == bucket("one", "--dry-run") not in (bucket("other"), earlier)
    sky.stored = ["another-bucket", earlier]
    assert bucket("one") == earlier

    sky.stored, rented = None, len(sky.commands)  # When the listing fails, the job does not start again from step 0.
    assert cli(*job(tiny_model, "--on", "skypilot", "--infra", "aws", "--yes")).code == 1
    assert len(sky.commands) == rented
    Path("run").mkdir()
    Path("run/launch.json").write_text(json.dumps({"name": earlier, "files": []}))
    assert bucket("one", "--dry-run") == earlier


def test_nothing_is_rented_without_a_yes(cli, sky, tiny_model, monkeypatch):
    words = job(tiny_model, "--on", "runpod", "--json")
    unasked = cli(*words)
    assert unasked.code == 2 and "--yes" in unasked.err
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr("typer.confirm", lambda *_, default, **__: default)
    declined = cli(*words)
    assert declined.json["status"] == "declined" and "1 x L4" in declined.err and "about $" in declined.err
    assert sky.commands == []


@pytest.mark.parametrize(
    ("more", "code", "message"),
    [
        ("hardware.memory=10MiB", 3, "Does not fit"),
        ("hardware.gpu=t4", 2, "choose auto or one of: l4"),
        ("push.repo=a/b/c", 2, "not a repository's name"),
        ("output=.", 2, "not from a launch"),
    ],
)
def test_refusals_come_before_spending(cli, sky, tiny_model, more, code, message):
    outcome = cli(*job(tiny_model, more, "--on", "runpod", "--yes"))
    assert outcome.code == code and message in outcome.err and sky.commands == []


def test_a_dry_run_picks_the_cheapest_card_and_contacts_no_one(cli, tiny_model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: pytest.fail("looked for a token"))
    words = runs.job(tiny_model, "hardware.memory=2GB")
    outcome = cli("launch", *words, "--on", "modal", "--dry-run", "--json")
    assert outcome.json["status"] == "dry-run" and all(Path(file).is_file() for file in outcome.json["files"])
    assert "describe this machine and are not sent: hardware.gpu, hardware.memory" in outcome.err
    assert Path("run-modal/modal-job.json").read_text() in outcome.err
    plans = cli("plan", *runs.job(tiny_model), "hardware.gpu=t4", "--compare", "--json").json["compare"]
    costs = [plan["cost"]["expected"] for plan in plans if plan["cost"] and plan["gpu"] in on_modal.CARDS]
    assert outcome.json["plan"]["cost"]["expected"] == min(costs)

    uncached = cli("launch", *words, "model=nobody/nothing", "--on", "runpod", "--dry-run")
    assert uncached.code == 2 and "A dry run downloads nothing" in uncached.err


@pytest.fixture
def at_modal(monkeypatch, tmp_path, planned_once):
    """The real SDK builds the app. Only its calls to the service are replaced."""
    act_as_machine(monkeypatch, tmp_path)
    store, state = tmp_path / "store", SimpleNamespace(events=[], function=None, interrupt=False, volumes=[])

    @contextmanager
    def running(app):
        try:
            yield
        except KeyboardInterrupt:  # as Modal does
            pass
        finally:
            state.events.append("released")

    def remote(function, job, mount, volume):
        state.function = function
        if state.interrupt:
            raise KeyboardInterrupt
        assert (job, mount) == ("/job", "/snugfit")
        return function.local(str(upload("run-modal/snugfit-job")), str(store), volume)

    def listdir(volume, path, recursive):
        kinds = {True: FileEntryType.FILE, False: FileEntryType.DIRECTORY}
        return [FileEntry(str(file.relative_to(store)), kinds[file.is_file()], 0, 0) for file in store.rglob("*")]

    monkeypatch.setattr(type(modal.Volume.objects), "list", lambda _: map(modal.Volume.from_name, state.volumes))
    monkeypatch.setattr(modal.App, "run", running)
    monkeypatch.setattr(modal.Function, "remote", remote)
    monkeypatch.setattr(modal.Volume, "commit", lambda volume: state.events.append("committed"))
    monkeypatch.setattr(modal.Volume, "listdir", listdir)
    monkeypatch.setattr(modal.Volume, "read_file", lambda volume, path: iter([(store / path).read_bytes()]))
    return state


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*executing locally")
def test_modal_accepts_the_app_and_its_job_runs_to_the_end(cli, at_modal, tiny_model):
    outcome = cli(*job(tiny_model, "train.time_limit=3d", "--on", "modal", "--yes"))
    assert outcome.code == 0 and at_modal.events == ["committed", "released"]
    assert runs.record()["status"] == "finished" and runs.weights().keys() == runs.weights("store/run").keys()
    assert not Path("run/checkpoints").exists() and not holds_token("run-modal")
    assert json.loads(Path("run-modal/modal-job.json").read_text())["function"]["timeout"] == 24 * 3600
    assert "saves and stops after 23.0 h" in outcome.err


def test_modal_interrupted(cli, at_modal, tiny_model):
    at_modal.interrupt, at_modal.volumes = True, [earlier := name_without_id("Modal")]
    outcome = cli(*job(tiny_model, "--on", "modal", "--yes"))
    assert outcome.code == 4 and at_modal.events == ["released"] and f"modal volume delete {earlier}" in outcome.err


@pytest.mark.parametrize("mine", ["run/.git/config", "run/adapter/notes.txt", "run-runpod/snugfit-job/notes.txt"])
def test_a_file_of_the_users_is_not_lost_with_a_folder(cli, sky, tiny_model, mine):
    sky.job, words = lambda task: 100, job(tiny_model, "--on", "runpod", "--yes")
    cli(*words)
    Path(mine).parent.mkdir(parents=True, exist_ok=True)
    Path(mine).write_text("mine")
    Path("run").mkdir(exist_ok=True)
    Path("run/launch.json").write_text(json.dumps({"name": sky.commands[-1][-1], "files": ["adapter/weights"]}))
    rented = len(sky.commands)
    assert cli(*words).code == 2 and Path(mine).read_text() == "mine" and len(sky.commands) == rented


def test_the_machine_gets_bubblewrap_and_goes_on_without_it(cli, sky, tiny_model, tmp_path):
    assert cli(*job(tiny_model, "--on", "runpod", "--dry-run")).code == 0
    (programs := tmp_path / "bin").mkdir()
    for name, ending in {"id": "echo 0", "rm": "", "uv": "", "apt-get": '[ "$1" = update ]'}.items():
        (programs / name).write_text(f'#!/bin/sh\necho {name} "$@" >> calls\n{ending}\n')
        (programs / name).chmod(0o755)
    environment = {"PATH": str(programs), "HOME": str(tmp_path)}
    subprocess.run([shutil.which("bash"), "run-runpod/snugfit-job/setup.sh"], env=environment, check=True)
    calls = Path("calls").read_text()
    assert calls.index("apt-get install --yes -qq bubblewrap") < calls.index("uv pip install")


def test_a_job_that_resumes_gets_the_rows_that_it_began_on(cli, sky, tiny_model, unplanned):
    rows = [*runs.some_rows(3), {"prompt": "Log in.", "completion": "ghp" + "_" + "a1B2c3" * 6}]
    runs.train(tiny_model, "train.steps=1", "data.secrets=warn", rows=rows)
    words = job(tiny_model, "--on", "runpod", "--dry-run", "--json")
    assert cli(*words).json["redacted"] == [str(Path("rows.jsonl").absolute())]  # The run was not a job's.
    Path("run/launch.json").write_text(json.dumps({"name": "snugfit-run", "files": []}))
    assert cli(*words).json["redacted"] == []
