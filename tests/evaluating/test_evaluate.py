import json
import os
import re
from pathlib import Path

import peft
import pytest
import torch
from stand_in_server import serving
from tiny import read_jsonl, save_tiny_model, tiny_tokenizer, write_jsonl
from transformers import AutoModelForCausalLM

import snugfit
from snugfit.data.rendering import load_renderer
from snugfit.evaluating.during_training import check_tasks, score_model
from snugfit.recipe.schema import Eval
from snugfit.sampling import connection
from snugfit.sampling.local import LocalSampler

TASKS = [{"task_id": n, "prompt": f"Make f return {n}.", "tests": f"assert f() == {n}"} for n in range(8)]


@pytest.fixture(autouse=True)
def _tasks(_own_folders, monkeypatch):
    write_jsonl("tasks.jsonl", TASKS)
    monkeypatch.setattr(connection, "RETRIES", 0)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


def returning(value):
    return f"```python\ndef f(): return {value}\n```"


def samples(name, pairs):
    return write_jsonl(name, [{"task_id": task_id, "completion": returning(value)} for task_id, value in pairs])


def asked(body):
    return int(re.search(r"\d+", body["messages"][-1]["content"])[0])


def test_samples_are_scored_for_the_tasks_that_they_name(cli):
    file = samples("s.jsonl", [(1, 1), ("1", 0), (0, 0), (0, 0), (2, "1 / 0"), (2, 0)])
    result = cli("eval", "--tasks", "tasks.jsonl", "--samples", file, "--json").json
    assert (result["tasks"], result["pass_at"]) == (3, pytest.approx({"1": 0.5, "2": 2 / 3}))
    assert result["interval"][0] < 0.5 < result["interval"][1]
    assert result["isolation"] in ("bubblewrap", "landlock", "seatbelt")
    assert [row["task_id"] for row in result["results"]] == list("001122")
    assert [row["status"] for row in result["results"]] == ["passed"] * 3 + ["failed", "error", "failed"]


def test_a_fault_of_the_grader_is_left_out_of_the_score(cli):
    write_jsonl("tasks.jsonl", [TASKS[0], TASKS[1] | {"setup": "import absent_library"}])
    outcome = cli("eval", "--tasks", "tasks.jsonl", "--samples", samples("s.jsonl", [(0, 0), (1, 1)]), "--json")
    assert (outcome.json["tasks"], outcome.json["pass_at"]) == (1, {"1": 1.0})
    assert outcome.json["results"][1]["status"] == "grader_error"
    assert "absent_library" in outcome.err
    nothing = cli("eval", "--tasks", "tasks.jsonl", "--samples", samples("s.jsonl", [(1, 1)]))
    assert (nothing.code, "No answer could be graded" in nothing.err) == (1, True)


def test_two_models_are_compared_task_by_task(cli):
    solves = {"new": range(1, 8), "old": range(2)}
    with serving(lambda body: returning(asked(body) if asked(body) in solves[body["model"]] else -1)) as server:
        words = ["eval", "ollama:new", "--against", "openai:old", "--tasks", "tasks.jsonl", "--base-url", server.url]
        result = cli(*words, "--json").json
    against = result["against"]
    assert (result["pass_at"], against["pass_at"], against["difference"]) == ({"1": 7 / 8}, {"1": 2 / 8}, 5 / 8)
    assert (against["gained"], against["lost"]) == (list("234567"), ["0"])
    assert (against["p_value"], against["significant"]) == (pytest.approx(2 * (1 + 7) / 2**7), False)
    assert json.loads(Path("evals/ollama-new/tasks.json").read_text()) == result

    hopeless = samples("s.jsonl", [(n, -1) for n in range(8)])
    shown = cli("eval", "--tasks", "tasks.jsonl", "--samples", result["samples"], "--against", hopeless).out
    assert "+87.5 points, more than noise (p = 0.016)" in shown


def test_an_interrupted_evaluation_asks_only_for_what_is_missing(cli):
    with serving(lambda body: returning(asked(body)) if asked(body) < 5 else 503) as server:
        words = ["eval", "openai:m", "--tasks", "tasks.jsonl", "--base-url", server.url, "--batch-size", 1, "--json"]
        assert cli(*words).code == 1
        (partial,) = Path("evals").glob("*/*.partial")
        partial.write_bytes(partial.read_bytes()[:-5])
        server.answer = lambda body: returning(asked(body)) if asked(body) >= 4 else 400
        result = cli(*words).json
        assert (result["pass_at"], len(read_jsonl(result["samples"]))) == ({"1": 1.0}, 8)
        # The server may hold another model under the same name by now.
        server.answer = lambda body: returning(-1)
        assert cli(*words).json["pass_at"] == {"1": 0.0}


def test_saved_samples_are_extended_and_never_stale(tmp_path):
    def completions(**options):
        result = snugfit.evaluate(model, tasks="tasks.jsonl", n=2, max_new_tokens=6, **{"limit": 3} | options)
        return {(row["task_id"], row["sample"]): row["completion"] for row in read_jsonl(result.samples)}

    model = save_tiny_model(tmp_path / "model")
    assert len(completions(limit=1)) == 2
    resumed = completions()
    assert resumed == completions(out="unbroken")
    assert len(set(resumed.values())) == 6
    assert completions(seed=1) != resumed
    save_tiny_model(model, initializer_range=0.5)
    assert completions() != resumed


def test_saved_answers_belong_to_a_models_content_and_not_to_its_file_times(tmp_path):
    def saved():
        return snugfit.evaluate(model, tasks="tasks.jsonl", limit=1, max_new_tokens=2).samples

    model = save_tiny_model(tmp_path / "model")
    weights, first = Path(model, "model.safetensors"), saved()
    weights.touch()
    assert saved() == first
    status = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert saved() != first


def test_a_smaller_evaluation_keeps_a_servers_earlier_answers_and_their_score(cli):
    with serving(lambda _: returning(0)) as server:
        words = ["eval", "openai:m", "--tasks", "tasks.jsonl", "--base-url", server.url, "--out", "out", "--json"]
        larger, smaller = cli(*words, "--limit", 3).json, cli(*words, "--limit", 1).json
        assert [len(read_jsonl(result["samples"])) for result in (larger, smaller)] == [3, 1]
        assert json.loads(Path("out/earlier/tasks.json").read_text()) == larger
        Path("out/tasks.json").write_text("[]")
        assert (cli(*words).code, len(server.requests)) == (2, 4)


def test_a_task_whose_reference_fails_is_out_of_the_score():
    tasks = [TASKS[0], TASKS[1] | {"reference": returning(7)}]
    result = snugfit.evaluate(tasks=tasks, samples=samples("s.jsonl", [(0, 0), (1, 7)]))
    assert (result.tasks, result.pass_at) == (1, {"1": 1.0})


def test_a_run_is_asked_with_its_system_prompt_and_keeps_its_scores(cli, tiny_model):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config)
    model.save_pretrained("run/adapter")
    tiny_tokenizer().save_pretrained("run/adapter")
    Path("run/run.json").write_text('{"format": 1, "status": "finished"}')
    Path("run/recipe.yaml").write_text(f"model: {tiny_model}\ndata: {{system: Be brief.}}\ntuning: {{method: lora}}\n")
    result = cli("eval", "run", "--tasks", "tasks.jsonl", "--limit", 2, "--max-new-tokens", 9, "--json").json
    assert json.loads(Path("run/eval/tasks.json").read_text()) == result
    assert result["settings"]["system"] == "Be brief."

    settings = Eval(tasks="tasks.jsonl", limit=2, max_new_tokens=9)
    check_tasks(settings)
    sampler = LocalSampler(model, load_renderer(tiny_model))
    recipe = snugfit.load_recipe(None, {"model": tiny_model, "data.system": "Be brief.", "eval": settings.model_dump()})
    assert score_model(sampler, sampler.renderer, recipe, Path("during"), 5) == {"tasks": 0.0}
    assert read_jsonl("during/tasks-step-5.jsonl") == read_jsonl(result["samples"])


def test_a_model_that_has_learnt_an_answer_scores_during_training(tiny_model):
    model, renderer = AutoModelForCausalLM.from_pretrained(tiny_model), load_renderer(tiny_model)
    prompt = renderer.prompt_ids([{"role": "user", "content": TASKS[0]["prompt"]}])
    ids = torch.tensor([[*prompt, *renderer.text_ids("def f(): return 0"), renderer.stop_ids[0]]])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    settings = Eval(tasks="tasks.jsonl", limit=4, max_new_tokens=20)
    check_tasks(settings)
    recipe = snugfit.load_recipe(None, {"model": tiny_model, "eval": settings.model_dump()})
    assert score_model(LocalSampler(model, renderer), renderer, recipe, Path("during"), 40) == {"tasks": 0.25}


def test_a_bad_task_file_fails_before_training():
    with pytest.raises(snugfit.InputError, match="no task file"):
        check_tasks(Eval(tasks="absent.jsonl"))
    with pytest.raises(snugfit.InputError, match="Rename one"):
        check_tasks(Eval(tasks=["tasks.jsonl", "./tasks.jsonl"]))


def test_only_raw_text_gets_the_stop_strings_of_a_completion(cli):
    stub = 'def f():\n    """One."""\n'
    row = {"task_id": "h", "prompt": stub, "entry_point": "f", "test": "def check(g):\n    assert g() == 1"}
    with serving(lambda _: "    return 1\n") as server:
        words = ["eval", "openai:m", "--tasks", write_jsonl("h.jsonl", [row]), "--base-url", server.url, "--json"]
        assert cli(*words).json["pass_at"] == cli(*words, "--raw").json["pass_at"] == {"1": 1.0}
    chat, raw = server.requests
    assert (stub.strip() in chat["messages"][0]["content"], "stop" in chat) == (True, False)
    assert (raw["prompt"], "\ndef " in raw["stop"]) == (stub, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "either a MODEL"),
        (["model", "--samples", "s.jsonl"], "either a MODEL"),
        (["--samples", "absent.jsonl"], "cannot be read"),
        (["--samples", "s.jsonl"], "line 2: no task has the id 99"),
        (["--samples", "tasks.jsonl"], "`completion` is missing"),
        (["--samples", "s.jsonl", "-n", 5], "do not apply"),
        (["model", "-n", 5, "--temperature", 0], "would be the same"),
        (["model", "--limit", 0], "above 0"),
    ],
)
def test_bad_input_is_refused(cli, words, message):
    samples("s.jsonl", [(0, 0), (99, 0)])
    outcome = cli("eval", "--tasks", "tasks.jsonl", *words)
    assert (outcome.code, message in outcome.err) == (2, True)


def test_a_wrong_rival_is_refused_before_any_sampling(cli):
    Path("empty").mkdir()
    with serving(lambda _: "") as server:
        words = ["eval", "openai:m", "--tasks", "tasks.jsonl", "--base-url", server.url, "--against"]
        assert [cli(*words, rival).code for rival in ("empty", "./absent", "base")] == [2, 2, 2]
    assert not server.requests
    with serving(lambda body: "" if body["model"] == "m" else 404) as server:
        words = ["eval", "openai:m", "--tasks", "tasks.jsonl", "--base-url", server.url, "--against"]
        assert [cli(*words, rival).code for rival in ("ollama:typo", "openai:typo")] == [2, 2]
    assert [request["model"] for request in server.requests] == ["typo", "typo"]


def test_a_run_is_compared_with_its_base_and_the_comparison_is_kept(cli, tiny_model):
    save_tiny_model(Path("run/model"))
    Path("run/run.json").write_text('{"format": 1, "status": "finished"}')
    Path("run/recipe.yaml").write_text(f"model: {tiny_model}\ntuning: {{method: full}}\n")
    Path("run/report.html").touch()
    words = ["eval", "run", "--tasks", "tasks.jsonl", "--limit", 1, "--max-new-tokens", 2, "--json"]
    against = cli(*words, "--against", "base").json["against"]
    assert against["model"] == str(tiny_model)
    assert "95% interval" in Path("run/report.html").read_text()
    assert cli(*words).json["against"] is None
    assert json.loads(Path("run/eval/tasks.json").read_text())["against"] == against
    cli(*words, "--max-new-tokens", 1)
    assert json.loads(Path("run/eval/tasks.json").read_text())["against"] is None
    assert json.loads(Path("run/eval/compared/tasks.json").read_text())["against"] == against
