"""The real huggingface_hub client, against a stand-in for the Hub on loopback."""

import base64
import json
import re
import shutil
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from exporting.tuned import edit_json, logits, read_json, save_run, stock, with_adapter
from huggingface_hub import ModelCard, constants
from tiny import write_jsonl

import snugfit
from snugfit.exporting.pushing import check_can_push
from snugfit.launching.session import Session
from snugfit.runs import find_model

TOKEN = "hf_madeUpForThisTest"


class StandIn(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        status, reply = self.route(self.server, self.path.partition("?")[0], body)
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = answer

    def route(self, hub, path, body):
        if path.startswith("/storage/"):
            hub.blobs[path.removeprefix("/storage/")] = body
            return 200, {}
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": f"Invalid credentials in {self.headers.get('Authorization')}"}
        if path == "/api/whoami-v2":
            scoped = [{"entity": {"name": name}, "permissions": granted} for name, granted in hub.scopes.items()]
            token = {"role": hub.role} | ({"fineGrained": {"scoped": scoped}} if hub.role == "fineGrained" else {})
            orgs = [{"name": "team", "roleInOrg": "write"}, {"name": "audience", "roleInOrg": "read"}]
            return 200, {"name": "me", "orgs": orgs, "auth": {"accessToken": token}}
        if path.endswith("/auth-check/write"):
            repo = hub.repos["/".join(path.split("/")[3:5])]
            return (200, {}) if repo.get("writable", True) else (403, {"error": "no write permission"})
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            hub.repos[name] = {"private": asked.get("private") or asked.get("visibility") == "private", "files": {}}
            return 200, {"url": f"{hub.url}/{name}"}
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            return 200, {
                "objects": [o | {"actions": {"upload": {"href": f"{hub.url}/storage/{o['oid']}"}}} for o in objects]
            }
        name, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(\w+)/main)?", path).groups()
        if not (repo := hub.repos.get(name)):
            return 404, {"error": "Repository not found"}
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith((".safetensors", ".gguf")) else "regular" for path in paths}
            return 200, {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        if action == "commit":
            return (400, {"error": "over quota"}) if hub.is_full else self.commit(hub, name, body)
        return 200, {"id": name, "private": repo["private"], "siblings": [{"rfilename": f} for f in repo["files"]]}

    def commit(self, hub, name, body):
        files = hub.repos[name]["files"]
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = (
                    hub.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        return 200, {"commitUrl": f"{hub.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repos, server.blobs, server.role, server.is_full = {}, {}, "write", False
        server.scopes = {}
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-login"))
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(tiny_model, tmp_path):
    folder = save_run(tiny_model, "run", recipe={"data": {"train": str(tmp_path / "secret-project/rows.jsonl")}})
    (folder / "manifest.json").write_text('{"counts": {"loaded": 120, "train": 96}}')
    metrics = [{"step": 0, "validation_loss": 2.5}, {"step": 6, "pass_at_1": {"own": 0.75}}]
    write_jsonl(folder / "metrics.jsonl", metrics)
    (folder / "eval").mkdir()
    (folder / "eval/mbpp.json").write_text('{"tasks": 50, "pass_at": {"1": 0.42}, "interval": [0.29, 0.56]}')
    return folder


def download(hub, repo):
    Path("downloaded").mkdir()
    for name, content in hub.repos[repo]["files"].items():
        Path("downloaded", name).write_bytes(content)
    return "downloaded"


def test_a_run_arrives_privately_as_an_adapter_that_loads(hub, run, cli, tiny_model):
    (run / "adapter/rows.jsonl").write_text("{}")
    outcome = cli("push", run, "coder", "--json")
    assert outcome.json["url"] == f"{hub.url}/me/coder"
    assert hub.repos["me/coder"]["private"] is outcome.json["private"] is True
    assert "rows.jsonl" in outcome.err and "rows.jsonl" not in hub.repos["me/coder"]["files"]
    assert logits(with_adapter(tiny_model, download(hub, "me/coder"))).equal(
        logits(with_adapter(tiny_model, run / "adapter"))
    )
    assert TOKEN not in outcome.out + outcome.err
    assert not [path for path in Path().rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


@pytest.mark.parametrize(("format", "out"), [(None, "run"), ("merged", "m"), ("gguf", "m.gguf"), ("ollama", "o")])
def test_the_card_tells_base_recipe_data_and_scores_but_no_paths(hub, run, cli, tiny_model, format, out):
    if format:
        snugfit.export(run, format, out, verify=False)
    assert cli("push", out, "team/coder", "--public").code == 0
    assert hub.repos["team/coder"]["private"] is False
    card = hub.repos["team/coder"]["files"]["README.md"].decode()
    for fact in (
        tiny_model.name,
        "rank: 16",
        "rows.jsonl",
        "| train | 96 |",
        "42.0% | 29.0% to 56.0%",
        "75.0% at step 6",
    ):
        assert fact in card
    assert "secret-project" not in card and str(tiny_model) not in card
    assert ModelCard(card).data.base_model is None  # the Hub refuses a card whose base is not a hub id


def test_nothing_private_is_published_with_an_adapter(hub, tiny_model, cli):
    key = "ghp_" + "a1B2c3D4e5F6g7H8i9J0kLmNoPqRsTuVwXyZ"
    data = {"system": "You work on Project Falcon.", "prompt": "Falcon: {code}", "where": {"customer": "Falcon"}}
    run = save_run(tiny_model, "run", recipe={"data": data})
    edit_json(run / "adapter/tokenizer_config.json", name_or_path=str(tiny_model), token=key)
    assert cli("push", run, "me/coder", "--public").code == 0
    files = hub.repos["me/coder"]["files"]
    for private in ("Falcon", str(tiny_model.parent), key):
        assert not [name for name, content in files.items() if private.encode() in content]
    assert b"PeftModel.from_pretrained(base_model" in files["README.md"]
    assert read_json(run / "adapter/adapter_config.json")["base_model_name_or_path"] == str(tiny_model)


def test_an_export_and_a_written_card_are_published_without_secrets(hub, tiny_model, cli):
    key = "ghp_" + "a1B2c3D4e5F6g7H8i9J0kLmNoPqRsTuVwXyZ"
    snugfit.export(save_run(tiny_model, "run", recipe={"data": {"system": "Project Falcon"}}), out="m", verify=False)
    edit_json("m/config.json", _name_or_path="/home/someone/base")
    cli("push", "m", "me/coder")
    files = hub.repos["me/coder"]["files"]
    assert b"Falcon" not in files["README.md"] and b"someone" not in files["config.json"]
    Path("m/README.md").write_text(f"Log in with {key}.")
    cli("push", "m", "me/coder")
    assert files["README.md"] == b"Log in with REDACTED."


def test_a_checkpoint_does_not_pass_for_the_final_model(hub, run, cli):
    shutil.copytree(run / "adapter", run / "checkpoints/step-2/adapter")
    assert "--out" in cli("export", run / "checkpoints/step-2").err
    cli("push", run / "checkpoints/step-2", "me/coder")
    card = hub.repos["me/coder"]["files"]["README.md"].decode()
    assert "rank: 16" in card and "pass@1" not in card


def test_a_checkpoints_adapter_is_loaded_as_its_run_trained_it(run):
    shutil.copytree(run / "adapter", run / "checkpoints/step-2/adapter")
    assert find_model(run / "checkpoints/step-2/adapter") == find_model(run / "checkpoints/step-2")


def test_a_hub_base_is_linked_and_a_written_card_is_kept(hub, run, cli):
    (run / "recipe.yaml").write_text("model: team/base\n")
    cli("push", run, "me/coder")
    assert ModelCard(hub.repos["me/coder"]["files"]["README.md"].decode()).data.base_model == "team/base"
    (run / "adapter/README.md").write_text("My own words")
    cli("push", run, "me/coder")
    assert hub.repos["me/coder"]["files"]["README.md"] == b"My own words"


def test_a_merged_model_takes_the_place_of_an_earlier_adapter(hub, run, cli):
    cli("push", run, "me/coder")
    hub.repos["me/coder"]["files"]["notes.md"] = b"kept"
    cli("push", snugfit.export(run).path, "me/coder")
    names = hub.repos["me/coder"]["files"]
    assert "notes.md" in names and not [name for name in names if name.startswith("adapter")]
    assert logits(stock(download(hub, "me/coder"))).equal(logits(stock("run/merged")))


def test_a_public_repository_gets_nothing_unless_that_is_asked_for(hub, run, cli):
    hub.repos["me/open"] = {"private": False, "files": {}}
    outcome = cli("push", run, "me/open")
    assert (outcome.code, "--public" in outcome.err, hub.blobs) == (2, True, {})
    with pytest.raises(snugfit.InputError, match="is public"):
        check_can_push("open")
    check_can_push("open", private=False)


@pytest.mark.parametrize(
    ("path", "repo", "token", "message"),
    [
        ("run", "me/coder", "", "hf auth login"),
        ("run", "me/coder", "hf_alsoMadeUp", "refuses your token"),
        ("run", "a/b/c", TOKEN, "not a repository's name"),
        ("missing", "me/coder", TOKEN, "not a folder"),
        ("run/eval", "me/coder", TOKEN, "holds no weights"),
    ],
)
def test_bad_input_creates_nothing(hub, run, cli, monkeypatch, path, repo, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    outcome = cli("push", path, repo)
    assert (outcome.code, message in outcome.err, hub.repos) == (2, True, {})
    assert not token or token not in outcome.err


def test_a_failed_upload_says_why(hub, run, cli):
    hub.is_full = True
    outcome = cli("push", run, "me/coder")
    assert (outcome.code, "over quota" in outcome.err, "Traceback" in outcome.err) == (1, True, False)


def test_the_check_before_a_run_finds_what_would_stop_its_push(hub):
    check_can_push("Team/coder")
    with pytest.raises(snugfit.InputError, match="not a member of other"):
        check_can_push("other/coder")
    hub.role = "read"
    with pytest.raises(snugfit.InputError, match="only read"):
        check_can_push("me/coder")
    assert hub.repos == {}


@pytest.mark.parametrize(
    ("repo", "scopes", "message"),
    [
        ("coder", {"me": ["repo.content.read", "repo.write"]}, None),
        ("Team/coder", {"me": [], "team": ["repo.contribute.write"]}, None),
        ("coder", {}, "cannot create me/coder"),
        ("coder", {"me": ["repo.content.read", "inference.serverless.write"]}, "cannot create me/coder"),
        ("coder", {"me/other": ["repo.write"], "team": ["repo.write"]}, "cannot create me/coder"),
        ("team/coder", {"me": ["repo.write"]}, "cannot create team/coder"),
        ("audience/coder", {"audience": ["repo.write"]}, "role in audience can only read"),
        ("other/shared", {"other/shared": ["repo.write"]}, None),
        ("me/readable", {"me/readable": ["repo.content.read"]}, "refuses your token"),
    ],
)
def test_the_check_before_a_run_knows_what_a_fine_grained_token_can_write(hub, repo, scopes, message):
    hub.role, hub.scopes = "fineGrained", scopes
    hub.repos["other/shared"] = {"private": True, "files": {}}
    hub.repos["me/readable"] = {"private": True, "files": {}, "writable": False}
    with pytest.raises(snugfit.InputError, match=message) if message else nullcontext():
        check_can_push(repo)
    assert len(hub.repos) == 2


def test_a_notebook_checks_its_push_before_it_trains(hub, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    hosted = Session(tmp_path / "run", "model: a/b", None, hours=11)
    hosted.check_push("me/coder")
    hub.role = "fineGrained"
    hosted.check_push("")
    with pytest.raises(snugfit.SnugfitError, match="PUSH_TO"):
        hosted.check_push("me/coder")
    assert "cannot create me/coder" in capsys.readouterr().out


def test_a_recipe_pushes_when_it_finishes(hub, cli, tiny_model, unplanned):
    write_jsonl("rows.jsonl", [{"prompt": f"add {n}", "completion": f"return {n}"} for n in range(4)])
    words = [f"model={tiny_model}", "data.train=rows.jsonl", "train.steps=1", "hardware.gpu=cpu", "output=trained"]
    assert cli("train", *words, "push.repo=other/coder").code == 2
    assert cli("train", *words, "push.repo=me/coder").code == 0
    files = hub.repos["me/coder"]["files"]
    assert files["adapter_model.safetensors"] == Path("trained/adapter/adapter_model.safetensors").read_bytes()
    assert b"| loaded | 4 |" in files["README.md"]
