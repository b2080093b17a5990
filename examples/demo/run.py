"""`make demo`: teach a small model a library that it has never seen, export it, and run the code that it writes."""

import json
import shutil
import sys
import textwrap
from pathlib import Path

from requests_for_binkit import held_out_tasks, training_rows

import snugfit

SHOWN = 3


def write_jsonl(path: str, rows: list[dict]) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def answers(run: str, step: int) -> dict[str, str]:
    lines = Path(run, "samples", f"held-out-step-{step}.jsonl").read_text().splitlines()
    return {sample["task_id"]: sample["completion"] for sample in map(json.loads, lines)}


def main() -> None:
    recipe = snugfit.load_recipe(Path(__file__).with_name("recipe.yaml"))
    tasks = held_out_tasks(30)
    write_jsonl(recipe.data.train, training_rows(320))
    write_jsonl(recipe.eval.tasks[0], tasks)
    shutil.rmtree(recipe.output, ignore_errors=True)  # a finished run would not be trained again

    trained = snugfit.train(recipe)

    before, after = answers(trained.output, 0), answers(trained.output, trained.result_step)
    for task in tasks[:SHOWN]:
        print(f"\n> {task['prompt']}")
        for title, given in (("Before", before), ("After", after)):
            print(f"\n  {title}:\n{textwrap.indent(given[task['task_id']].strip(), '    ')}")

    print()
    exported = snugfit.export(trained.output)
    options = {"max_new_tokens": recipe.eval.max_new_tokens, "out": Path(trained.output, "eval", "merged")}
    scored = snugfit.evaluate(exported.path, tasks=recipe.eval.tasks[0], **options)
    print(f"\n{exported.headline()}")
    if (kept := exported.verification.gain_kept) is not None:
        print(f"It keeps {kept:.0%} of the fall in loss on {exported.verification.measured_on}.")
    print(f"Try it: .venv/bin/snugfit generate runs/demo/run/merged '{tasks[-1]['prompt']}'")
    scores = [trained.scores[when]["held-out"] for when in ("before", "after")]
    print(f"pass@1 on {len(tasks)} held-out tasks, by running the code: {scores[0]:.0%} before, {scores[1]:.0%} after.")
    print(f"The exported model scores {scored.pass_at['1']:.0%}.")


if __name__ == "__main__":
    try:
        main()
    except snugfit.SnugfitError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
