"""The least work that the commands without a model have to do."""

import ast
import hashlib
import json
from pathlib import Path

from ruamel.yaml import YAML


def copy_yaml(path: str) -> None:
    YAML().dump(YAML().load(Path(path)), Path("new.yaml"))


def hash_file(path: Path) -> None:
    with path.open("rb") as file:
        hashlib.file_digest(file, "sha256")


def parse_tree(folder: Path) -> None:
    for path in folder.rglob("*.py"):
        ast.parse(path.read_bytes())


def read_metrics(runs: list[Path]) -> None:
    for run in runs:
        for line in (run / "metrics.jsonl").read_bytes().splitlines():
            json.loads(line)
