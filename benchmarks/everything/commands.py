"""The case of each command but `train`, whose cases are in objectives.py."""

import gzip
import json
from collections.abc import Callable
from functools import partial
from itertools import islice

from benchmarks.everything.case import RECIPE, Call, Case, Peer
from benchmarks.everything.inputs import CHATS, TASKS, Inputs

_FLOORS, _PLAIN = "benchmarks.everything.floors", "benchmarks.everything.plain_runs"
_READING = "import typer, pydantic.main, ruamel.yaml"
_TOKENIZER = "from transformers import AutoTokenizer"
_MODEL = f"{_TOKENIZER}, AutoModelForCausalLM, LlamaForCausalLM"
_ADAPTER = f"{_MODEL}; import peft"


def init(inputs: Inputs, is_large: bool) -> Case:
    data = str(inputs.data / CHATS)
    config = {"base_model": inputs.model, "datasets": [{"path": data, "type": "chat_template"}]}
    words = ["init", "new.yaml", f"model={inputs.model}", f"data.train={data}"]
    if is_large:
        config |= {"adapter": "lora", "lora_r": 16, "lora_alpha": 32, "lora_target_linear": True, "num_epochs": 3}
        config |= {"sequence_len": 2048, "micro_batch_size": 2, "gradient_accumulation_steps": 4, "warmup_steps": 10}
        words = ["init", "new.yaml", "--from", RECIPE]
    floor = Peer("Floor: read and write YAML", _READING, Call(f"{_FLOORS}:copy_yaml", RECIPE))
    return Case("an Axolotl config" if is_large else "2 keys", words, floor, recipe=config)


def prepare(inputs: Inputs, is_large: bool, *, is_cached: bool) -> Case:
    data = inputs.code_chats(4000) if is_large else inputs.data / CHATS
    recipe, call = {"model": inputs.model, "data": {"train": str(data)}}, Call("snugfit:prepare", RECIPE)
    peer = Peer("The tokenizer alone", _TOKENIZER, Call(f"{_PLAIN}:tokenize", inputs.model, data))
    if is_cached:
        peer = Peer("Floor: hash the data", f"{_READING}, numpy", Call(f"{_FLOORS}:hash_file", data))
    rows = f"{len(data.read_bytes().splitlines()):,} rows"
    return Case(rows, ["prepare", RECIPE], peer, call, recipe, call if is_cached else None, keeps_tokens=is_cached)


def plan(inputs: Inputs, is_large: bool) -> Case:
    rows, length = (1_000_000, 8192) if is_large else (100, 512)
    recipe = {"model": inputs.model, "data": {"max_length": length}, "hardware": {"gpu": "t4" if is_large else "cpu"}}
    floor = Peer("Floor: build the model without weights", _ADAPTER, Call(f"{_PLAIN}:build_empty", inputs.model))
    call = Call("snugfit:plan", RECIPE, rows=rows)
    return Case(f"{rows:,} rows of {length:,} tokens", ["plan", RECIPE, "--rows", rows], floor, call, recipe)


def _sampling(inputs: Inputs, prompts: list[str], tokens: int) -> Peer:
    return Peer("transformers' generate", _MODEL, Call(f"{_PLAIN}:generate", inputs.model, prompts, tokens))


def generate(inputs: Inputs, is_large: bool) -> Case:
    prompt, tokens = "Write a long tutorial on sorting algorithms in Python.", 64 if is_large else 8
    words = ["generate", inputs.model, prompt, "--max-new-tokens", tokens]
    call = Call(f"{__name__}:ask", inputs.model, prompt, tokens)
    return Case(f"{tokens} tokens", words, _sampling(inputs, [prompt], tokens), call)


def ask(model: str, prompt: str, tokens: int) -> None:
    from snugfit import Client

    Client(model).generate(prompt, max_new_tokens=tokens)


def evaluate(inputs: Inputs, is_large: bool) -> Case:
    count, tokens, tasks = *((8, 32) if is_large else (1, 8)), inputs.data / TASKS
    with gzip.open(tasks, "rt", encoding="utf-8") as file:
        prompts = [json.loads(line)["prompt"] for line in islice(file, count)]
    work = Call(f"{_PLAIN}:generate_and_start_python", inputs.model, prompts, tokens)
    floor = Peer("Floor: transformers' generate, and an empty process for each answer", _MODEL, work)
    words = ["eval", inputs.model, "--tasks", tasks, "--limit", count, "--max-new-tokens", tokens]
    call = Call("snugfit:evaluate", inputs.model, tasks=tasks, limit=count, max_new_tokens=tokens)
    return Case(f"{count} x {tokens} tokens of HumanEval", words, floor, call)


def collect(inputs: Inputs, is_large: bool) -> Case:
    # The command fails unless it can keep an answer, so these are questions that a small model answers briefly.
    prompts, tokens = [f"What is {number} + 2?" for number in range(2, 34 if is_large else 4)], 24
    tasks = inputs.write("sums", ({"prompt": prompt} for prompt in prompts))
    words = ["collect", inputs.model, "--tasks", tasks, "--out", "rows.jsonl", "--keep-all", "--max-new-tokens", tokens]
    return Case(f"{len(prompts)} short answers", words, _sampling(inputs, prompts, tokens))


def tasks(inputs: Inputs, is_large: bool) -> Case:
    tree = inputs.source_tree(*(("asyncio", "email", "logging", "xml") if is_large else ("json",)))
    floor = Peer("Floor: parse each file", "import typer, ast", Call(f"{_FLOORS}:parse_tree", tree))
    return Case(f"{len(list(tree.rglob('*.py')))} files", ["tasks", tree, "--out", "tasks.jsonl"], floor)


def export(inputs: Inputs, is_large: bool) -> Case:
    run, recipe, setup = inputs.run, {}, None
    if is_large:
        run, setup = inputs.folder / "wide-run", Call("snugfit:train", RECIPE)
        recipe = inputs.training("wide", inputs.answers(2), {"output": str(run), "tuning": {"rank": 64}})
    work = Call(f"{_PLAIN}:merge", inputs.model, run / "adapter", inputs.answers(2 if is_large else 1))
    peer = Peer("peft: merge, save, reload and compare", _ADAPTER, work)
    words, call = ["export", run, "--out", "merged"], Call("snugfit:export", run, out="merged")
    return Case(f"rank {64 if is_large else 16}", words, peer, call, recipe, setup)


def report(inputs: Inputs, is_large: bool) -> Case:
    count, steps = (4, 10_000) if is_large else (1, 100)
    runs = inputs.long_runs(count, steps)
    floor = Peer("Floor: read the metrics", f"{_READING}, numpy, jinja2", Call(f"{_FLOORS}:read_metrics", runs))
    return Case(f"{count} x {steps:,} steps", ["report", *runs, "--out", "report.html"], floor)


def check(inputs: Inputs, is_large: bool) -> Case:
    only = "sft run" if is_large else "llama, fp32"
    floor = Peer("Floor: two passes through a tiny random model", _ADAPTER, Call(f"{_PLAIN}:try_tiny_model"))
    return Case(f"`{only}`", ["check", "--only", only], floor)


CASES: dict[str, Callable[[Inputs, bool], Case]] = {
    "init": init,
    "prepare fresh": partial(prepare, is_cached=False),
    "prepare cached": partial(prepare, is_cached=True),
    "plan": plan,
    "generate": generate,
    "eval": evaluate,
    "collect": collect,
    "tasks": tasks,
    "export": export,
    "report": report,
    "check": check,
}
