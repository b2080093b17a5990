"""The jobs of the commands that use a model, done with plain transformers and peft."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.data.prepare_speed import Stopwatch, run_tokenizer
from benchmarks.everything.case import PRECISION_VARIABLE
from benchmarks.everything.inputs import Row
from benchmarks.peers.harness import DTYPES


def precision() -> str:
    return os.environ[PRECISION_VARIABLE]


def load_model(name: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[precision()])


def tokenize(model: str, data: Path) -> None:
    run_tokenizer(data, model, Stopwatch())


def _with_adapter(model: torch.nn.Module) -> torch.nn.Module:
    return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def build_empty(model: str) -> None:
    with torch.device("meta"):
        _with_adapter(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)))


def generate(model: str, prompts: list[str], tokens: int) -> list[str]:
    """Returns the greedy answers to all the prompts, which are decoded in one batch."""
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids = load_model(model).generate(**batch, max_new_tokens=tokens, do_sample=False)
    return tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :])


def generate_and_start_python(model: str, prompts: list[str], tokens: int) -> None:
    """The answers are not run, because there is no sandbox here."""
    for _ in generate(model, prompts, tokens):
        subprocess.run([sys.executable, "-I", "-c", ""], check=True)


@torch.no_grad()
def merge(model: str, adapter: Path, rows: list[Row]) -> None:
    tokenizer, tuned = AutoTokenizer.from_pretrained(model), PeftModel.from_pretrained(load_model(model), adapter)
    batches = [tokenizer.apply_chat_template(row["prompt"] + row["completion"], return_tensors="pt") for row in rows]
    before = [tuned(**batch).logits for batch in batches]
    tuned.merge_and_unload().save_pretrained("merged")
    tokenizer.save_pretrained("merged")
    merged = load_model("merged")
    print([(merged(**batch).logits - logits).abs().max() for batch, logits in zip(batches, before, strict=True)])


def try_tiny_model() -> None:
    """A check compares two results, so it needs at least two passes."""
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model, ids = _with_adapter(LlamaForCausalLM(LlamaConfig(vocab_size=512, **shape))), torch.randint(512, (1, 512))
    for _ in range(2):
        model(input_ids=ids, labels=ids).loss.backward()
