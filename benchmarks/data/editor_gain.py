"""Measures how much more of a held-out line SmolLM2 gets right after it is tuned on a repository.

The recipe is the one that `snugfit init` writes. SmolLM2 has no infilling tokens, so its rows run from left to right.
The tuned model is compared, on the same lines and with the same text above them, with the base as an editor uses it,
without names or context, and with the base that is given the tuned model's context. Give a repository that was begun
after 2024, which the model cannot have seen.
"""

import json
import tempfile
import time
from itertools import accumulate

import snugfit
from benchmarks.command import new_parser
from benchmarks.data.editor_scores import scores_of
from benchmarks.internals import Prepared, Sample, compare_rows, run_command

MODEL = "HuggingFaceTB/SmolLM2-135M"


def remove_context(prepared: Prepared) -> None:
    """Cuts each validation row at the end of the comment that names its file."""
    for index, (sample,) in enumerate(prepared.validation):
        prompt = [
            prepared.renderer.codec.decode([token]) for token in sample.input_ids[: sample.loss_mask.argmax() + 1]
        ]
        text = "".join(prompt)
        if (comment := text.rfind(" Path: ")) >= 0:
            first = sum(end <= text.index("\n", comment) for end in accumulate(map(len, prompt)))
            first = min(first, len(prompt) - 2)  # One token must come before the first that is scored.
            prepared.validation.fill_in(index, Sample(sample.input_ids[first:], sample.loss_mask[first:]))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("repository")
    parser.add_argument("settings", nargs="*", help="recipe keys, such as train.steps=75")
    parser.add_argument("--output", help="the run's folder; a temporary one by default")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        output = given.output or f"{scratch}/run"
        file = f"{scratch}/recipe.yaml"
        if status := run_command(["init", given.repository, file, f"model={MODEL}", *given.settings]):
            raise SystemExit(status)
        # The run's own validations would only repeat the scoring below. The held-out files are the same without them.
        hardly_validating = {"data.max_validation_rows": 1, "train.eval_every": 10**6}
        snugfit.train(snugfit.load_recipe(file, {"output": output} | hardly_validating))
        recipe = snugfit.load_recipe(file, {"output": f"{scratch}/none"})
        prepared = snugfit.prepare(recipe)
        tuned = scores_of(output, recipe, prepared)
        bases = {"the base with the same context": scores_of(MODEL, recipe, prepared)}
        remove_context(prepared)
        bases["the base without context"] = scores_of(MODEL, recipe, prepared)

    files, lines = len(prepared.manifest["held_out_files"]), tuned.count("exact_lines")
    print(f"{lines:,.0f} lines of {files} held-out files; {time.process_time():,.0f} CPU seconds")
    for name, base in bases.items():
        for measure, found in compare_rows(tuned, base, "accepted_characters", name).measures.items():
            figures = {"tuned": found.value, "base": found.other, "gain": found.value / found.other - 1}
            print(json.dumps({"against": name, "measure": measure, **figures, "p_value": found.p_value}))
