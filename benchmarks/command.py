"""The command `python -m benchmarks NAME [ARGUMENTS]` runs one benchmark. Without a name, it lists them all."""

import argparse
import ast
import importlib
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def summaries() -> dict[str, str]:
    """Returns the first sentence about each benchmark, which is any module in a folder here that defines `main`."""
    found = {}
    for file in sorted(ROOT.glob("benchmarks/*/*.py")):
        module = ast.parse(file.read_text(encoding="utf-8"))  # importing them all would load torch and the peers
        if any(isinstance(node, ast.FunctionDef) and node.name == "main" for node in module.body):
            name = f"{file.parent.name}.{file.stem}".removesuffix(".__init__")
            found[name] = (ast.get_docstring(module) or "").partition("\n")[0]
    return found


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns the argument parser of the benchmark that is being run."""
    return argparse.ArgumentParser(
        f"python -m benchmarks {sys.argv[0]}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def same_benchmark(*arguments: str) -> list[str]:
    """Returns a command that runs the current benchmark in a new process, with these arguments."""
    return [sys.executable, "-m", "benchmarks", sys.argv[0], *arguments]


def main() -> None:
    known, name = summaries(), sys.argv[1] if sys.argv[1:] else "--help"
    if name not in known:
        listing = "".join(f"\n  {each:<26}{summary}" for each, summary in known.items())
        usage = f"Usage: python -m benchmarks NAME [ARGUMENTS]. NAME --help gives its arguments.\n{listing}"
        if name not in ("-h", "--help"):
            sys.exit(f"There is no benchmark named {name}.\n{usage}")
        print(usage)
        return
    # Child processes import this package too, from any folder and in the peers' own environments.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    del sys.argv[0]
    importlib.import_module(f"benchmarks.{name}").main()
