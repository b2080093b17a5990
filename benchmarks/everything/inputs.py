"""The files that the cases read, which are cut from the public data sets or made up."""

import json
import shutil
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.data.prepare_speed import write_rows

DATA_FILES = CHATS, PAIRS, TASKS = "bench_mbpp.jsonl", "dpo_en_demo.json", "HumanEval.jsonl.gz"
_MOST_PAIR_CHARACTERS = 1200

Row = dict[str, Any]


@dataclass(frozen=True)
class Inputs:
    model: str
    data: Path  # the public data sets
    folder: Path  # for everything that the benchmark writes

    @property
    def run(self) -> Path:
        """The folder of the run that is trained before the first case."""
        return self.folder / "first-run"

    def write(self, name: str, rows: Iterable[Row]) -> str:
        path = self.folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return str(path)

    def answers(self, count: int) -> list[Row]:
        """Returns MBPP's first chats, each divided into a prompt and a completion."""
        lines = (self.data / CHATS).read_text(encoding="utf-8").splitlines()[:count]
        chats = (json.loads(line)["messages"] for line in lines)
        return [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]

    def pairs(self, count: int) -> list[Row]:
        """Returns the first preference pairs that are short and have one question."""
        found = []
        for row in json.loads((self.data / PAIRS).read_text(encoding="utf-8")):
            if len(row["conversations"]) == 1 and len(json.dumps(row)) <= _MOST_PAIR_CHARACTERS:
                answers = {key: [{"role": "assistant", "content": row[key]["value"]}] for key in ("chosen", "rejected")}
                found.append({"prompt": [{"role": "user", "content": row["conversations"][0]["value"]}], **answers})
        return found[:count]

    def code_chats(self, count: int) -> Path:
        """Returns a file of chats of about 500 tokens."""
        if not (path := self.folder / f"code-{count}.jsonl").exists():
            write_rows(path, count)
        return path

    def source_tree(self, *packages: str) -> Path:
        """Returns a folder with a copy of these packages of Python's standard library."""
        tree = self.folder / "-".join(packages)
        for name in packages:
            source = Path(sysconfig.get_path("stdlib"), name)
            shutil.copytree(source, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
        return tree

    def long_runs(self, count: int, steps: int) -> list[Path]:
        """Returns copies of `run` whose metrics repeat its first step with a falling loss."""
        lines = map(json.loads, (self.run / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
        first = next(line for line in lines if "loss" in line)
        runs = [self.folder / f"run-{number}-of-{steps}" for number in range(count)]
        for run in runs:
            shutil.copytree(self.run, run, ignore=shutil.ignore_patterns("checkpoints"))
            made_up = (first | {"step": step, "loss": first["loss"] / step**0.1} for step in range(1, steps + 1))
            self.write(f"{run.name}/metrics", made_up)
            record = json.loads((run / "run.json").read_text(encoding="utf-8"))
            (run / "run.json").write_text(json.dumps(record | {"step": steps, "steps": steps}), encoding="utf-8")
        return runs

    def training(self, name: str, rows: list[Row], keys: dict[str, Any]) -> dict[str, Any]:
        """Returns a recipe that takes one step on all the `rows`."""
        data = {"train": self.write(name, rows), "split": [1, 0, 0]}
        train = {"batch_size": len(rows), "steps": 1}
        return {"model": self.model, "output": "run", "data": data, "train": train} | keys
