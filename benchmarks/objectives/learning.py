"""Measures how far each objective raises held-out pass@1 after a short SFT warm start.

The tasks are the demo's: requests for a made-up library, graded by running the code. One held-out set has new requests
with the words of the training set, and the other names depots and goods that no training request does. Each seed has
its own warm start. Runs that have already finished in the folder are not repeated.

Choose settings with --tuning, which scores two sets that share no request with the reported ones.

For docs/benchmarks.md, each objective went on with 240 other requests, and the scores are from greedy decoding with
seeds 0, 1 and 2. On one thread of a busy Xeon or EPYC, grpo took about 18 minutes, dpo 22 with its sampling, and sdpo
and sdft 8 each. The warm models fail 24 to 30 of the tasks with new words. They pass all of those when shown a correct
answer, and 12% to 32% when shown the tests' feedback on their own answers.
"""

import json
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import snugfit
from benchmarks.command import ROOT, new_parser
from benchmarks.internals import hint_from_answer, hint_from_feedback

sys.path.append(str(ROOT / "examples" / "demo"))
from requests_for_binkit import held_out_tasks, training_tasks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Write Python."  # in place of the model's own, which is as long as a request
LONGEST_ANSWER = 48
WARM_ROWS, TRAINING_TASKS, DPO_ROUND = 96, 240, 80
SAMPLING = {"train.batch_size": 8, "objective.max_new_tokens": LONGEST_ANSWER, "train.schedule": "constant"}
IN_ORDER = SAMPLING | {"objective.select_prompts": False}  # Each step then samples the number that the docs give.
SETTINGS = {
    "grpo": IN_ORDER | {"train.steps": 30, "train.learning_rate": 1e-4},
    "sdpo": IN_ORDER | {"train.steps": 12, "train.learning_rate": 5e-5, "train.batch_size": 4},
    "sdft": SAMPLING | {"train.steps": 15, "train.learning_rate": 1e-4},
    "dpo": {"train.learning_rate": 3e-5, "train.batch_size": 8, "objective.beta": 0.5},
}


def write_jsonl(path: Path, rows: list[dict]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def train(output: Path, data: str, keys: dict) -> Path:
    usual = {"model": MODEL, "output": output, "data.train": data, "data.system": SYSTEM, "data.split": [1, 0, 0]}
    snugfit.train(snugfit.load_recipe(overrides=usual | {"train.precision": "fp32"} | keys))
    return output


def task_sets(tuning: bool) -> tuple[list[dict], dict[str, list[dict]]]:
    """Returns the training tasks, and either the held-out sets for choosing settings or the reported ones."""
    trained = WARM_ROWS + TRAINING_TASKS
    requests, words = training_tasks(trained + 400), held_out_tasks(200)
    seen = {task["prompt"] for task in requests[:trained]}

    def unseen(tasks: list[dict], count: int) -> list[dict]:
        return [task for task in tasks if task["prompt"] not in seen][:count]

    held_out = {"new-requests": unseen(requests, 100), "new-words": unseen(words, 60)}
    if not tuning:
        seen |= {task["prompt"] for tasks in held_out.values() for task in tasks}
        held_out = {"new-requests": unseen(requests, 100), "new-words": unseen(words, 60)}
    return requests[:trained], held_out


def warm_start(folder: Path, tasks: list[dict], seed: int) -> Path:
    """Trains with SFT. A quarter of the prompts include a correct answer, as a self-distillation teacher's will."""
    rows = [
        {"prompt": task["prompt"] + hint_from_answer(task["reference"]) * (number % 4 == 3)}
        | {"completion": task["reference"]}
        for number, task in enumerate(tasks)
    ]
    data = write_jsonl(folder / "warm.jsonl", rows)
    return train(folder / "warm", data, {"train.batch_size": 4, "train.learning_rate": 1e-3, "seed": seed})


def own_pairs(folder: Path, model: Path, tasks: list[dict], seed: int) -> list[dict]:
    """Returns a passing and a failing answer of the model, for each request on which it gives both."""
    file = write_jsonl(folder / "pair-tasks.jsonl", tasks)
    scored = snugfit.evaluate(model, tasks=file, n=6, temperature=1.0, max_new_tokens=LONGEST_ANSWER, seed=seed)
    lines = map(json.loads, Path(scored.samples).read_text().splitlines())
    texts = {(line["task_id"], line["sample"]): line["completion"] for line in lines}
    answers = defaultdict(dict)
    for result in scored.results:
        side = "chosen" if result.status == "passed" else "rejected"
        answers[result.task_id].setdefault(side, texts[result.task_id, result.sample])
    return [
        {"prompt": task["prompt"]} | answers[task["task_id"]] for task in tasks if len(answers[task["task_id"]]) > 1
    ]


def improve(folder: Path, name: str, start: Path, tasks: list[dict], seed: int) -> Path:
    def one_run(label: str, adapter: Path, rows: list[dict]) -> Path:
        keys = SETTINGS[name] | {"objective.name": name, "tuning.adapter": str(adapter), "seed": seed}
        return train(folder / label, write_jsonl(folder / f"{label}.jsonl", rows), keys)

    if name == "dpo":  # DPO overshoots on fixed pairs, so each round samples new ones and trains on them once
        for number, first in enumerate(range(0, len(tasks), DPO_ROUND)):
            start = one_run(f"dpo{number}", start, own_pairs(folder, start, tasks[first : first + DPO_ROUND], seed))
        return start
    answered = [{"prompt": task["prompt"], "completion": task["reference"]} for task in tasks]
    return one_run(name, start, answered if name == "sdft" else tasks)


def score(model: Path, tasks: str, **options: str) -> Any:
    return snugfit.evaluate(model, tasks=tasks, max_new_tokens=LONGEST_ANSWER, **options)


def show_help_of_hints(folder: Path, warm: Path, tasks: list[dict], before: Any) -> None:
    if not (failed := {result.task_id: result.feedback for result in before.results if result.status != "passed"}):
        return
    for name, hint_for in {
        "a correct answer": lambda task: hint_from_answer(task["reference"]),
        "its own test feedback": lambda task: hint_from_feedback(failed[task["task_id"]]),
    }.items():
        hinted = [task | {"prompt": task["prompt"] + hint_for(task)} for task in tasks if task["task_id"] in failed]
        passing = score(warm, write_jsonl(folder / "hinted.jsonl", hinted)).pass_at["1"]
        print(f"  shown {name}, it passes {passing:.1%} of the {len(hinted)} that it failed", flush=True)


def measure(folder: Path, seed: int, names: list[str], tuning: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tasks, held_out = task_sets(tuning)
    files = {name: write_jsonl(folder / f"{name}.jsonl", some) for name, some in held_out.items()}
    warm, tasks = warm_start(folder, tasks[:WARM_ROWS], seed), tasks[WARM_ROWS:]
    before = {name: score(warm, file) for name, file in files.items()}
    print(f"warm start, seed {seed}")
    for name, result in before.items():
        print(f"  {name}: pass@1 {result.pass_at['1']:.1%} of {result.tasks}", flush=True)
    if {"sdpo", "sdft"} & set(names):
        show_help_of_hints(folder, warm, held_out["new-words"], before["new-words"])

    for name in names:
        started = time.monotonic()
        run = improve(folder, name, warm, tasks, seed)
        print(f"{name}, seed {seed}: {(time.monotonic() - started) / 60:.1f} minutes")
        for kind, file in files.items():
            after = score(run, file, against=before[kind].samples)
            change = f"{len(after.against.gained)} gained, {len(after.against.lost)} lost"
            print(f"  {kind}: pass@1 {after.pass_at['1']:.1%}; {change}, p = {after.against.p_value:.2g}", flush=True)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--tuning", action="store_true", help="score the sets that settings are chosen on")
    options = parser.parse_args()
    for seed in options.seeds:
        measure(options.folder.absolute() / f"seed-{seed}", seed, options.only, options.tuning)
