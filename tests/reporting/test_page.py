"""What the report says, and which run folders it copes with."""

import html
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from reporting.folders import falling, folder, steps, validated, write_lines

from snugfit.recipe.units import format_duration
from snugfit.reporting.page import write_report


def drawn(page, title):
    """A chart's points by line, as {step: value}."""
    (chart,) = re.findall(rf'aria-label="{title} by step">(.*?)</svg>', page.read_text(), re.DOTALL)
    lines = re.findall(r"""data-label="(.*?)" data-points='(.*?)'""", chart)
    return {label: {step: value for _, step, value in json.loads(points)} for label, points in lines}


@pytest.mark.parametrize(
    ("lines", "headline"),
    [
        (validated(steps(100, loss=falling), [2, 1.6, 1.4, 1.3, 1.2]), "Still improving"),
        (validated(steps(100, loss=falling), [2, 1.6, 1.3, 1.4, 1.5]), "Overfitting since step 50"),
        (validated(steps(100, loss=lambda done: 1 + done), [2, 1.6, 1.3, 1.4, 1.5]), "Getting worse since step 50"),
        (validated(steps(100, loss=falling), [2, 1.6, 1.3, 1.298, 1.301]), "Levelled off since step 50"),
        (validated(steps(100, loss=falling), [2, 2.1, 2.2, 2.3, 2.4]), "Worse than at the start"),
        (validated(steps(100, loss=falling), [2, 2, 2, 2, 1.999]), "No clear change"),
        (steps(100, 0.02, loss=falling), "Training loss is still falling"),
        (steps(100, 0.1, loss=lambda done: max(1, 3 - 8 * done)), "Training loss has fallen"),
        (steps(100, 0.1, loss=lambda done: 1 + done), "Training loss is rising"),
        (steps(100, 0.3, loss=lambda _: 2), "No clear change"),
        (steps(3, loss=falling), "Too short to tell"),
        (steps(100, 0.05, loss=lambda done: done, reward=lambda done: done), "Reward is still rising"),
        (steps(100, 0.05, loss=lambda _: 0, reward=lambda done: min(0.8, 3 * done)), "Reward has risen"),
        (steps(100, 0.05, reward=lambda done: done if done <= 0.75 else 0.1), "Reward has fallen since step 75"),
        (steps(100, 0.2, loss=falling, reward=lambda _: 0.5), "No clear change in reward"),
        ([line | {"reward": None} for line in steps(100, loss=falling)], "Training loss is still falling"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_diagnosis_follows_the_curves(cli, lines, headline):
    result = cli("report", folder("run", lines), "--json").json
    assert result["runs"][0]["headline"] == headline
    assert f"<h2>{headline}</h2>" in Path(result["path"]).read_text()


def test_a_failed_run_says_why_and_what_is_left(cli):
    lines = steps(20, reward=lambda _: 0, no_signal_share=lambda _: 1)
    lines[4] |= {"loss": None, "skipped": "its loss is not finite"}
    out = cli("report", folder("run", lines, status="failed", error="The reward collapsed.", result_step=8)).out
    assert "Failed after step 20. The reward collapsed." in out
    assert "checkpoint of step 8" in out and "The first is step 5" in out and "100% of the recent groups" in out


def test_a_long_run_gives_a_small_page_that_keeps_its_spikes():
    lines = steps(100_000, 0.05, loss=falling)
    lines[31_336]["loss"], lines[77_776]["loss"] = 9.0, 0.125
    page = write_report([folder("run", lines)])
    points = drawn(page, "Loss")["training"]
    assert (points[31_337], points[77_777], min(points), max(points)) == ("9.00", "0.125", 1, 100_000)
    assert page.stat().st_size < 200_000


def test_the_page_follows_a_file_that_grows_and_is_rewound():
    lines = steps(6, loss=lambda done: 6 * done)
    run = folder("run", lines[:2], status="running")

    def shown():
        return {step: float(value) for step, value in drawn(write_report([run]), "Loss")["training"].items()}

    text = json.dumps(lines[2]) + "\n"
    with (run / "metrics.jsonl").open("a", buffering=1) as file:
        print(text[:30], end="", file=file, flush=True)
        assert shown() == {1: 1, 2: 2}
        file.write(text[30:])
        assert shown() == {1: 1, 2: 2, 3: 3}
    write_lines(run / "metrics.jsonl", lines[:1] + [line | {"loss": 7.0} for line in lines[1:4]])
    assert shown() == {1: 1, 2: 7, 3: 7, 4: 7}


@pytest.mark.parametrize("name", ["run.json", "recipe.yaml", "manifest.json", "metrics.jsonl"])
@pytest.mark.parametrize("damaged", [False, True])
def test_a_missing_or_damaged_file_is_named_and_the_rest_is_shown(cli, name, damaged):
    run = folder("run", steps(10, loss=falling))
    (run / name).write_text('{"half": [\n') if damaged else (run / name).unlink()
    outcome = cli("report", run)
    assert outcome.code == 0
    assert name in outcome.out or (name, damaged) == ("metrics.jsonl", False)  # as it is before the first step
    assert ("Gradient norm" in (run / "report.html").read_text()) == (name != "metrics.jsonl")


@pytest.mark.parametrize("values", [[0], [0, 0], [-2, -2], [-3, 0], [1e-12, 1e30], [1, math.nan, math.inf]])
def test_odd_values_are_drawn_inside_the_plot(values):
    lines = [{"step": step, "loss": value, "truncated_share": 1} for step, value in enumerate(values, 1)]
    paths = re.findall(r' d="M(.*?)"', write_report([folder("run", lines)]).read_text())
    numbers = [float(number) for path in paths for number in re.split("[MLh ]", path)]
    assert numbers and all(0 <= number <= 100 for number in numbers)


def test_sdft_keeps_its_two_losses_apart():
    page = write_report([folder("run", validated(steps(4, loss=falling), [9, 8]), "objective.name=sdft")])
    assert list(drawn(page, "Loss")) == ["Loss"]
    assert drawn(page, "Validation loss") == {"validation": {0: "9.00", 4: "8.00"}}


def test_runs_of_one_name_are_told_apart(cli):
    runs = [folder(f"{parent}/run", steps(5, loss=falling)) for parent in "ab"]
    page = Path(cli("report", *runs, runs[0], "--json").json["path"])
    assert page == Path("report.html") and list(drawn(page, "Loss")) == ["a/run", "b/run"]


def test_bad_arguments_are_refused(cli):
    run = folder("runs/first", steps(2, loss=falling))
    for words, message in [
        (["absent"], "absent is not a run"),
        (["runs"], "Did you mean runs/first?"),
        ([run, "--out", run / "run.json"], "ends in .html"),
        ([run, "--out", run / "run.json/page.html"], "Choose another path"),
        ([folder("newer", [], format=3)], "Upgrade snugfit"),
    ]:
        outcome = cli("report", *words)
        assert outcome.code == 2 and message in outcome.err


def test_reporting_imports_no_torch():
    run = folder("run", steps(2, loss=falling))
    script = f"import sys, snugfit.cli.main as m; sys.exit(m.main(['report', '{run}']) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_time_in_steps_is_set_beside_the_planned_time_in_steps():
    plan = {"tokens": 10_000, "tokens_per_second": 250, "seconds": {"expected": 55}}
    page = write_report([folder("run", steps(10, loss=falling), plan=plan)]).read_text()
    assert f"planned {format_duration(40)}" in page


def test_a_report_holds_no_credentials(cli):
    token = "ghp_" + "k3J9xQ2mZ7" * 4
    keys = "objective.name=distill objective.teacher=openai:big objective.teacher_url=http://me:hunter@127.0.0.1:1"
    run = folder("run", steps(2), *keys.split(), "objective.sampler=vllm", "objective.sampler_args=--api-key sesame")
    write_lines(run / "rollouts.jsonl", [{"step": 1, "prompt": "Look.", "responses": [{"text": f"I saw {token}"}]}])
    assert cli("report", run).code == 0
    page = (run / "report.html").read_text()
    assert "I saw REDACTED" in page and "me:REDACTED@" in page and "hunter" not in page and "sesame" not in page


def episode(*commands, output="<b>a.py</b>"):
    messages = []
    for command in commands:
        call = {"function": {"name": "bash", "arguments": command}}
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": output}]
    return [*messages, {"role": "assistant", "content": "Done.", "reasoning_content": "It passes."}]


def shown_turns(messages):
    """The label and the text of each part that the page shows of a rollout with these messages."""
    run = folder("run", steps(2))
    response = {"text": "raw text", "reward": 1, "messages": messages}
    write_lines(run / "rollouts.jsonl", [{"step": 1, "prompt": "Look.", "responses": [response]}])
    page = write_report([run], Path("page.html")).read_text()
    parts = re.findall(r'<p class="turn[^>]*>([^<]*)</p>\s*<pre[^>]*>\n([^<]*)</pre>', page)
    assert ("raw text" in page) != bool(parts)
    return [(label, html.unescape(text)) for label, text in parts]


def test_an_episode_is_shown_turn_by_turn():
    token = "ghp_" + "k3J9xQ2mZ7" * 4
    commands = {"command": 'ls\necho "<é>"'}, json.dumps({"command": f"echo {token}"}), {"a": [1], "b": "c"}, "{broken"
    texts = 'ls\necho "<é>"', "echo REDACTED", "a: [1]\nb: c", "{broken"
    expected = [
        part for n, text in enumerate(texts, 1) for part in [(f"Turn {n}: bash", text), ("Output", "<b>a.py</b>")]
    ]
    assert shown_turns(episode(*commands)) == [*expected, ("Turn 5: reasoning", "It passes."), ("Turn 5", "Done.")]


def test_a_long_episode_keeps_its_start_and_its_end():
    parts = shown_turns(episode(*[{"command": "ls"}] * 1000, output="x" * 9000))
    assert len(parts) == 121 and parts[-1] == ("Turn 1001", "Done.") and "1,882 parts" in parts[60][1]
    assert max(len(text) for _, text in parts) < 4100


@pytest.mark.parametrize("messages", [None, 7, [3], [{}], [{"role": "assistant", "tool_calls": [{}]}], episode()])
def test_a_rollout_without_a_readable_episode_is_shown_as_its_text(messages):
    assert shown_turns(messages) == []
