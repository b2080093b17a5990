"""Time the start of an agent's shell on a large repository, one command in it, and many episodes at once.

Each task has another file changed, as planted bugs do. The very first copy writes every file, and is timed apart.
"""

import random
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.command import new_parser
from snugfit.tasks.environments.bash import bash_environment
from snugfit.tasks.environments.environment import Scene
from snugfit.tasks.environments.workspace import workspace_of
from snugfit.tasks.isolation import Isolation, SelfConfined
from snugfit.tasks.sandbox import Sandbox
from snugfit.tasks.task import Project, ProjectTests, Task

ISOLATIONS = {"best": None, "landlock": SelfConfined("landlock"), "none": Isolation()}
GROUP = 8  # GRPO plays each task this often.


def make_projects(store: Path, files: int, count: int) -> list[Project]:
    """Writes a store of `count` trees, each of `files` files of about 5 kB."""
    draw = random.Random(0)

    def change(number: int) -> str:
        text = "".join(f"value_{line} = compute({draw.randrange(10**6)})\n" for line in range(200))
        return f"M 644 inline package_{number // 25}/module_{number}.py\ndata {len(text)}\n{text}\n"

    commit = "commit refs/heads/main\ncommitter a <a@localhost> 0 +0000\ndata 0\n"
    stream = commit + "".join(map(change, range(files)))
    stream += "".join(commit + change(draw.randrange(files)) for _ in range(count - 1))
    subprocess.run(["git", "init", "-q", "--bare", store], check=True)
    subprocess.run(["git", "-C", store, "fast-import", "--quiet"], input=stream, text=True, check=True)
    trees = subprocess.check_output(["git", "-C", store, "log", "--format=%T", "main"], text=True).split()
    return [Project(str(store), tree, "") for tree in trees]


def scene_of(project: Project, sandbox: Sandbox) -> Scene:
    return Scene({}, Task("task", "", [], ProjectTests(project, ("test",))), {}, sandbox)


def seconds_of(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def one_episode(project: Project, sandbox: Sandbox) -> dict[str, float]:
    def copy_for_judge() -> None:
        with workspace_of(project):
            pass

    with closing(bash_environment(scene_of(project, sandbox))) as shell:
        times = {"start": seconds_of(shell.start)}
        command = partial(shell.step, "bash", {"command": "echo more >>package_0/module_0.py"})
        times["command"] = statistics.mean(seconds_of(command) for _ in range(20))
        times["diff"] = seconds_of(partial(shell.judge, ""))
        times["close"] = seconds_of(shell.close)
    return times | {"copy for the judge": seconds_of(copy_for_judge)}


def many_episodes(projects: list[Project], sandbox: Sandbox, count: int) -> None:
    """Plays `count` episodes, none of which gets past its first command until all have started."""
    all_started = threading.Barrier(count, timeout=600)

    def play(number: int) -> None:
        with closing(bash_environment(scene_of(projects[number // GROUP], sandbox))) as shell:
            shell.start()
            all_started.wait()
            for _ in range(20):
                shell.step("bash", {"command": f"echo {number} >>package_0/module_0.py"})
            if not str(shell.judge("")).endswith(f"+{number}\n" * 20):
                raise SystemExit(f"Episode {number} has the wrong changes.")

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(play, range(count)))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--files", type=int, default=5000)
    parser.add_argument("--episodes", type=int, default=32, help="how many run at once")
    parser.add_argument("--isolation", choices=ISOLATIONS, default="best", help="Only bubblewrap has overlays.")
    options = parser.parse_args()
    sandbox = Sandbox(isolation=ISOLATIONS[options.isolation])
    with tempfile.TemporaryDirectory() as folder:
        projects = make_projects(Path(folder), options.files, 10 + options.episodes)
        print(f"{options.files:,} files, under {sandbox.isolation}")
        first, *others = [one_episode(project, sandbox) for project in projects[:10]]
        print(f"The first start: {first['start'] * 1000:.0f} ms. Medians over {len(others)} other tasks:")
        for name in first:
            print(f"  {name}: {statistics.median(times[name] for times in others) * 1000:.1f} ms")
        for name in ("the first time", "again"):
            seconds = seconds_of(partial(many_episodes, projects[10:], sandbox, options.episodes))
            print(f"{options.episodes} episodes of 20 commands at once, {name}: {seconds:.1f} s")
            projects.reverse()
