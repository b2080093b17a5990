"""Makes commit and bug tasks from real projects, and lets scripted agents solve them and cheat at them.

Each REPO is a clone of a project that pytest tests. The agents are behind a stand-in server, and work through `bash`.
Every task is vetted before its first answer is judged: its reference must pass, and its unchanged files must fail.
"""

import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.command import ROOT, new_parser
from snugfit.cli.main import main as snugfit

sys.path.insert(0, str(ROOT / "tests"))

from scripted_agents import CHEATS, play, solve


@contextmanager
def timed(label: str) -> Iterator[None]:
    def cpu_seconds() -> float:
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    began, cpu_before = time.monotonic(), cpu_seconds()
    yield
    print(f"{label}: {time.monotonic() - began:.0f} s, {cpu_seconds() - cpu_before:.0f} CPU s", flush=True)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("repositories", metavar="REPO", nargs="+", type=Path)
    parser.add_argument("--python", help="an interpreter with pytest, and with what the tests import")
    parser.add_argument("--commits", type=int, default=16, help="for each project")
    parser.add_argument("--bugs", type=int, default=100, help="for each project")
    parser.add_argument("--cheats", type=int, default=5, help="how many tasks of each file every cheat is tried on")
    parser.add_argument("--out", type=Path, default=Path("project-tasks"), help="task files that are here are reused")
    options = parser.parse_args()
    python = ["--python", options.python] if options.python else []
    for repository in options.repositories:
        for kind, count in {"commit": options.commits, "bug": options.bugs}.items():
            if not count:
                continue
            file = options.out / f"{repository.resolve().name}-{kind}.jsonl"
            words = ["tasks", str(repository), "--kind", kind, "--count", str(count), "--out", str(file)]
            if not file.exists():
                with timed(f"{file.stem}, making"):
                    if snugfit([*words, "--minutes", "60", *python]):
                        sys.exit(1)
            for script in (solve, *CHEATS):
                with timed(f"{file.stem}, {script.__name__}"):
                    score, _ = play(file, script, limit=None if script is solve else options.cheats)
                    print(dict(Counter(result.status for result in score.results)), end=" ")
                for result in score.results:
                    if result.status == "grader_error" or (result.status == "passed") != (script is solve):
                        print("Unexpected:", result.task_id, result.status, result.feedback)
