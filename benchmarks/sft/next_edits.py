"""Measures what tuning on a repository's next edits gains over the untuned model, and over changing nothing.

A short run trains on the older commits, and gives its own verdict on the newest, which it held out. Plain transformers
and peft then count the held-out windows that each model gets exactly right. Greedy decoding writes a window when each
of its tokens is the likeliest, so one forward pass tells, where sampling would take far longer on a CPU. Whether
a model stops after the window is not counted, since the untuned one has never seen how. The windows of one commit are
alike, so the test of significance takes the commit as its unit.
"""

import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import snugfit
from benchmarks.command import new_parser
from benchmarks.sft.running import print_table, say
from snugfit.evaluating.edit_tasks import edit_rows
from snugfit.evaluating.paired_test import paired_test
from snugfit.model.devices import find_device
from snugfit.model.precision import DTYPES
from snugfit.runs import RunFolder


@torch.no_grad()
def is_greedy(model: Any, prompt: list[int], answer: list[int]) -> bool:
    logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer), use_cache=False).logits[0]
    return logits.argmax(-1).tolist() == answer


def p_value_by_commit(ours: dict[str, bool], theirs: dict[str, bool]) -> float:
    gains = defaultdict(list)
    for task_id, passed in ours.items():
        gains[task_id.partition(":")[0]].append(passed - theirs[task_id])
    return paired_test(list(map(sum, gains.values())), list(map(len, gains.values())), 0.01).p_value


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("repository", type=Path, help="a clone with its whole history")
    parser.add_argument("output", type=Path, help="the run folder, which is kept")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=56, help="of four rows each")
    parser.add_argument("--tasks", type=int, default=48)
    options = parser.parse_args()
    keys = {"model": options.model, "data.train": str(options.repository), "output": str(options.output)}
    keys |= {"data.rows": "next_edit", "data.max_validation_rows": 96, "train.batch_size": 4}
    keys |= {"train.steps": options.steps, "train.eval_every": options.steps}

    trained = snugfit.train(snugfit.load_recipe(None, keys))
    say(f"Trained on {trained.tokens:,} tokens in {time.process_time():.0f} CPU seconds.")
    print(RunFolder(options.output).record()["verdict"]["sentence"])
    tasks = edit_rows(options.repository, RunFolder(options.output), options.tasks, seed=0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPES[find_device(on_cpu=True).fastest_precision]),
        RunFolder(options.output).adapter,
        autocast_adapter_dtype=False,
    )
    passes: dict[str, dict[str, bool]] = {"Tuned": {}, "Untuned": {}}
    for task in tasks:
        prompt, answer = (tokenizer.encode(text) for text in (task["prompt"], task["reference"].rstrip()))
        passes["Tuned"][task["task_id"]] = is_greedy(model, prompt, answer)
        with model.disable_adapter():
            passes["Untuned"][task["task_id"]] = is_greedy(model, prompt, answer)
        say(f"{task['task_id']}: {[passed[task['task_id']] for passed in passes.values()]}")
    is_kept = {task["task_id"]: task["current"].strip() == task["reference"].strip() for task in tasks}
    passes["Changing nothing"] = is_kept
    rows = []
    for name, passed in passes.items():
        kinds = [[passed[task_id] for task_id, kept in is_kept.items() if kept == wanted] for wanted in (False, True)]
        p_value = "" if name == "Tuned" else f"{p_value_by_commit(passes['Tuned'], passed):.2g}"
        rows.append([name, *(f"{sum(some)} of {len(some)}" for some in (passed.values(), *kinds)), p_value])
    commits = len({task_id.partition(":")[0] for task_id in is_kept})
    say(f"The tasks are from {commits} commits. Everything took {time.process_time():.0f} CPU seconds.")
    print_table(["", "Right", "Where an edit is due", "Where none is", "p, against the tuned model"], rows, {})
