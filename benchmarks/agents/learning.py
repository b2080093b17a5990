"""Measures how far `collect`, SFT and GRPO raise the share of held-out bugs that a model fixes through the shell.

The project is made up. It has twelve kinds of one-line function for each of 25 goods, and `snugfit tasks` plants a bug
in each function. The bugs for ten of the goods are held out. A scripted teacher fixes 40 of the others, which is enough
for SFT to teach the commands, but not what every kind of function should return. GRPO goes on with the rest, once with
`objective.select_prompts` and once without. Whatever has already finished in the folder is not repeated.

The analysis is fixed. Each run's last step is compared with the SFT run by `snugfit eval --against`. The runs are
compared with each other by the tokens that they have sampled when their held-out score first gets three quarters of
the way from the SFT run's to the lower of their final scores, interpolated between validations. Choose settings with
--tuning, which holds out other goods.
"""

import json
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import snugfit
from benchmarks.agents.tiny_project import GOODS, TEST_COMMAND, teachers_turn, write_project
from benchmarks.command import new_parser
from benchmarks.internals import run_command
from benchmarks.objectives.learning import MODEL, write_jsonl

DEMONSTRATIONS, TURNS, TOKENS = 40, 3, 168
SFT = {"train.batch_size": 2, "train.learning_rate": 1e-3}
GRPO = {
    "objective.name": "grpo",
    "objective.tools": "bash",
    "objective.max_turns": TURNS,
    "objective.max_new_tokens": TOKENS,
    "train.batch_size": 8,
    "train.learning_rate": 3e-4,
    "train.schedule": "constant",
    "train.result": "last",
}
# A step with selection samples more, so that run has fewer steps.
ARMS = {
    "selected": {"train.steps": 12, "train.eval_every": 2},
    "plain": {"train.steps": 18, "train.eval_every": 3, "objective.select_prompts": False},
}


def read_jsonl(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def command(*words: object) -> None:
    if code := run_command([str(word) for word in words]):
        raise SystemExit(code)


@contextmanager
def served_teacher(results: dict[str, str]) -> Iterator[str]:
    """Serves the scripted teacher on a loopback port, as an OpenAI server would, and gives its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.reply({"data": [{"id": "teacher"}]})

        def do_POST(self) -> None:
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.reply({"choices": [{"message": teachers_turn(results, asked["messages"]), "finish_reason": "stop"}]})

        def reply(self, body: dict) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def make_tasks(folder: Path, tuning: bool) -> dict[str, str]:
    """Writes the project and three files of its bugs, and returns what each function should return."""
    goods = GOODS.split()
    held_out, trained = goods[10:20] if tuning else goods[:10], goods[20:35]
    results, planted = write_project(folder / "project", held_out + trained, int(tuning)), folder / "bugs.jsonl"
    if not planted.exists():
        options = "--kind", "bug", "--test-command", TEST_COMMAND, "--count", len(results)
        command("tasks", folder / "project", *options, "--out", planted)
    # Two bugs in one function would not be independent evidence. The split is by goods, to hold out more than a fifth.
    by_function = {task["fail_to_pass"][0]: task for task in read_jsonl(planted) if task.pop("split")}
    tasks = {True: [], False: []}
    for name, task in sorted(by_function.items()):
        tasks[name.rpartition("_")[2] in held_out].append(task)
    random.Random(0).shuffle(tasks[False])
    write_jsonl(folder / "held-out.jsonl", tasks[True])
    write_jsonl(folder / "shown.jsonl", tasks[False][:DEMONSTRATIONS])
    write_jsonl(folder / "practised.jsonl", tasks[False][DEMONSTRATIONS:])
    return results


def train(output: Path, keys: dict) -> None:
    usual = {"model": MODEL, "output": output, "data.split": [1, 0, 0], "data.system": "Fix bugs."}
    snugfit.train(snugfit.load_recipe(overrides=usual | keys))


def score(folder: Path, model: Path, **options: object) -> Any:
    limits = {"tools": ["bash"], "max_turns": TURNS, "max_new_tokens": TOKENS}
    return snugfit.evaluate(model, tasks=str(folder / "held-out.jsonl"), **limits, **options)


def curve(run: Path) -> list[tuple[int, float]]:
    """Returns the tokens that the run had sampled at each validation, and its held-out score there."""
    lines = read_jsonl(run / "metrics.jsonl")
    sampled = accumulate(line.get("sampled_tokens", 0) for line in lines)
    pairs = zip(sampled, lines, strict=True)
    return [(tokens, line["validation_reward"]) for tokens, line in pairs if "validation_reward" in line]


def tokens_to_reach(points: list[tuple[int, float]], mark: float) -> float:
    for (start, low), (end, high) in pairwise(points):
        if low < mark <= high:
            return start + (end - start) * (mark - low) / (high - low)
    return 0  # The run began at the mark.


def compare(runs: dict[str, Path]) -> None:
    curves = {name: curve(run) for name, run in runs.items()}
    start, end = (min(points[at][1] for points in curves.values()) for at in (0, -1))
    mark = start + 0.75 * (end - start)
    for name, run in runs.items():
        steps = [line for line in read_jsonl(run / "metrics.jsonl") if "sampled_tokens" in line]
        with_signal = sum(line["sampled_prompts"] * (1 - line["no_signal_share"]) for line in steps)
        print(f"{name}: " + ", ".join(f"{reward:.1%} at {tokens:,} tokens" for tokens, reward in curves[name]))
        print(f"  {tokens_to_reach(curves[name], mark):,.0f} sampled tokens to reach {mark:.1%}")
        print(f"  {curves[name][-1][0] / with_signal:,.0f} sampled tokens for each group with a signal")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", choices=ARMS, default=list(ARMS), help="the GRPO runs to make")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the GRPO runs")
    parser.add_argument("--tuning", action="store_true", help="hold out the goods that settings are chosen on")
    options = parser.parse_args()
    folder = options.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)  # `collect` keeps its samples in the working folder.

    if not (folder / "sft" / "adapter").exists():
        with served_teacher(make_tasks(folder, options.tuning)) as url:
            agent = "--tools", "bash", "--max-turns", TURNS, "--tasks", folder / "shown.jsonl"
            command("collect", "openai:teacher", "--base-url", url, *agent, "--out", folder / "rows.jsonl")
        train(folder / "sft", SFT | {"data.train": str(folder / "rows.jsonl")})
    before = score(folder, folder / "sft")
    print(f"sft: {before.pass_at['1']:.1%} of {before.tasks} held-out bugs", flush=True)

    runs = {name: folder / f"{name}-{options.seed}" for name in ARMS}
    data = {"data.train": str(folder / "practised.jsonl"), "data.validation": str(folder / "held-out.jsonl")}
    for name in options.only:
        started = time.monotonic()
        train(runs[name], GRPO | ARMS[name] | data | {"tuning.adapter": str(folder / "sft"), "seed": options.seed})
        minutes = (time.monotonic() - started) / 60
        after = score(folder, runs[name], against=before.samples)
        change = f"{len(after.against.gained)} gained, {len(after.against.lost)} lost, p = {after.against.p_value:.2g}"
        print(f"{name}: {after.pass_at['1']:.1%} after {minutes:.0f} minutes; {change}", flush=True)
    if all((run / "adapter").exists() for run in runs.values()):
        compare(runs)


if __name__ == "__main__":
    main()
