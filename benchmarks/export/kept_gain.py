"""Measures how much of a small gain each kind of export keeps, in stock transformers and in llama.cpp.

It tunes SmolLM2-135M-Instruct on made-up SQL questions for 10 steps at 2e-5 in bf16, which takes minutes on a CPU
without bf16 instructions. The GGUF files are scored if llama-server is on the PATH.
"""

import itertools
import random
import shutil
import statistics
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import snugfit
from benchmarks.command import new_parser
from snugfit.exporting.llama_cpp import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TABLES = {
    "users": ["name", "age", "city"],
    "orders": ["total", "status", "day"],
    "books": ["title", "year", "price"],
    "cars": ["brand", "speed", "color"],
}
QUESTIONS = {
    "List the {0} of all {2} ordered by {1}.": "SELECT {0} FROM {2} ORDER BY {1};",
    "Count {2} for each {0} where {1} is set.": "SELECT {0}, COUNT(*) FROM {2} WHERE {1} IS NOT NULL GROUP BY {0};",
}


def sql_rows():
    rows = [
        {"prompt": question.format(*columns, table), "completion": answer.format(*columns, table)}
        for table, names in TABLES.items()
        for columns in itertools.product(names, repeat=2)
        for question, answer in QUESTIONS.items()
    ]
    random.Random(0).shuffle(rows)
    return rows


@torch.no_grad()
def loss_in_transformers(model, samples):
    losses = []
    for sample in samples:
        ids = torch.tensor(sample.input_ids).long()
        logprobs = model(ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])
        losses += (-logprobs[sample.loss_mask[1:], 0]).tolist()
    return statistics.fmean(losses)


def loss_in_llama_cpp(file, samples):
    """The server is made to write each right token, and reports the probability that it had before that."""
    losses = []
    with serve("llama-server", file) as ask:
        for sample in samples:
            ids = sample.input_ids.tolist()
            for at in sample.loss_mask.nonzero()[0]:
                forced = {"logit_bias": [[ids[at], 1000]], "temperature": 0, "n_predict": 1, "n_probs": 1}
                (step,) = ask("completion", prompt=ids[:at], **forced)["completion_probabilities"]
                assert step["id"] == ids[at]
                losses.append(-step["logprob"])
    return statistics.fmean(losses)


def main():
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path, help="where the run and its exports go; a finished run is reused")
    folder = parser.parse_args().folder
    settings = {"model": MODEL, "output": folder / "run", "data.train": sql_rows(), "data.split": [0.8, 0.2, 0]}
    settings |= {"train.steps": 10, "train.batch_size": 4, "train.learning_rate": 2e-5, "train.precision": "bf16"}
    recipe = snugfit.load_recipe(None, settings)
    run, samples = snugfit.train(recipe).output, [row[0] for row in snugfit.prepare(recipe).validation]

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    base = loss_in_transformers(model, samples)
    model = PeftModel.from_pretrained(model, Path(run, "adapter"))
    trained = loss_in_transformers(model, samples)
    print(f"On {len(samples)} held-out rows, the loss falls from {base:.4f} to {trained:.4f}.")

    def show(name, loss, export=None):
        reported = f"; `export` reported {export.verification.gain_kept:.1%}" if export else ""
        print(f"{name:<34} {loss:.4f}, which keeps {(base - loss) / (base - trained):.1%}{reported}", flush=True)

    show("peft's merge, rounded to bf16", loss_in_transformers(model.merge_and_unload().bfloat16(), samples))
    merged = snugfit.export(run, out=folder / "merged")
    show(
        "merged, in transformers",
        loss_in_transformers(AutoModelForCausalLM.from_pretrained(merged.path), samples),
        merged,
    )
    for dtype in ("f16", "q8_0", "q4_k_m") if shutil.which("llama-server") else ():
        export = snugfit.export(run, "gguf", folder / f"{dtype}.gguf", dtype=dtype)
        show(f"{dtype}, in llama.cpp", loss_in_llama_cpp(export.path, samples), export)
