"""The tool `bash`: a shell that lasts for the episode, in the sandbox, among a private copy of the task's files."""

import os
import shlex
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from snugfit.tasks.commands import copy_repository, toolchain_for
from snugfit.tasks.compiling import GO_VARIABLES, write_files
from snugfit.tasks.environments import disk
from snugfit.tasks.environments.changes import changes_in
from snugfit.tasks.environments.environment import Environment, EnvironmentEndedError, Scene
from snugfit.tasks.environments.harbor_bash import HarborBash
from snugfit.tasks.environments.janitor import remove_folder, temporary_folder
from snugfit.tasks.environments.shell import Shell
from snugfit.tasks.environments.shell_text import SHELL_LIMITS, mistake_in, shown
from snugfit.tasks.environments.workspace import FILE_TIME, GIT_TIMES, PROJECT_FOLDER, workspace_of
from snugfit.tasks.isolation import Access, Isolation
from snugfit.tasks.project_runtime import project_access, project_preamble
from snugfit.tasks.sandbox import Limits, Sandbox
from snugfit.tasks.task import Command, HarborTask, Project, ProjectTests, Verdict

# No program waits for a person, and Python never runs the stale bytecode of a file that was edited twice in a second.
_VARIABLES = GO_VARIABLES | {"PAGER": "cat", "EDITOR": "true", "TERM": "dumb", "PYTHONDONTWRITEBYTECODE": "1"}
_probing = threading.Lock()


# The model is shown this signature and docstring, so changing them changes the training tokens.
def bash(command: str) -> None:
    """Run a command in a bash shell that keeps its state.

    Args:
        command: The command.
    """


def bash_environment(scene: Scene) -> Environment:
    """Return the environment in which `bash` runs for this scene's task."""
    if scene.task and isinstance(scene.task.check, HarborTask):
        return HarborBash(scene, scene.task.check)
    return SandboxedBash(scene)


class SandboxedBash(Environment):
    """A shell on this machine. In a project, the answer that is judged is the diff of the agent's changes."""

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._limits = replace(SHELL_LIMITS, seconds=scene.timeout or SHELL_LIMITS.seconds)
        self._shell = Shell(scene.sandbox, self._limits)
        self._folders, self._lock = ExitStack(), threading.Lock()
        self._git: Path | None = None
        self._disk: disk.SharedDisk | None = None

    def start(self) -> None:
        try:
            with self._lock:
                self._shell.stop_if_closed()
                self._start()
        except OSError as error:
            raise EnvironmentEndedError(f"The shell cannot start: {error}", is_models_fault=False) from error

    def _start(self) -> None:
        isolation, check = self.scene.sandbox.require(), self.scene.task and self.scene.task.check
        with _probing:
            has_overlay = _has_overlays(isolation)
        preamble = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in (_VARIABLES | GIT_TIMES).items())
        preamble += f"cd {PROJECT_FOLDER} || exit\n"
        if isinstance(check, ProjectTests):
            home, size, access = self._copy_project(check.project, is_shared=has_overlay)
            preamble += project_preamble(check.project)
        else:
            home, size, access = self._copy_files(check if isinstance(check, Command) else None)
        access = replace(access, outlives_thread=True, scratch_bytes=disk.DISK_BYTES)
        self._home = isolation.own_scratch or str(home)
        if has_overlay:
            self._shell.start(replace(access, workspace=None, overlay=str(home)), preamble)
            self._shell.check_disk = partial(disk.check_own_disk, self._shell.root + self._home, disk.DISK_BYTES)
        else:
            self._disk = disk.SharedDisk(home, disk.DISK_BYTES, size)
            self._shell.check_disk = self._disk.check
            self._shell.start(access, preamble)

    def _copy_project(self, project: Project, *, is_shared: bool) -> tuple[Path, int, Access]:
        workspace = self._folders.enter_context(workspace_of(project, with_git=True, is_shared=is_shared))
        self._git, access = workspace.git, project_access(project, workspace.files)
        access = replace(access, workspace=str(workspace.home), readable=(*access.readable, str(workspace.git)))
        return workspace.home, workspace.size, access

    def _copy_files(self, command: Command | None) -> tuple[Path, int, Access]:
        home = temporary_folder()
        self._folders.callback(remove_folder, home)
        (home / PROJECT_FOLDER).mkdir()
        if command and command.repository:
            copy_repository(Path(command.repository).resolve(), home / PROJECT_FOLDER)
        write_files(home / PROJECT_FOLDER, self.scene.files)
        for path in (home, *home.rglob("*")):
            os.utime(path, (FILE_TIME, FILE_TIME))
        toolchain = toolchain_for(command.line if command else "", self.scene.task.language if self.scene.task else "")
        return home, disk.size_of(home), Access(toolchain, workspace=str(home))

    def step(self, tool: str, arguments: dict[str, Any]) -> str:
        if mistake := mistake_in(arguments):
            return mistake
        outcome = self._shell.run(arguments["command"], self._limits.seconds)
        output = outcome.stdout
        if not self.scene.sandbox.require().own_scratch:  # The home folder then has a random name.
            output = output.replace(self._home, "~")
        return shown(output.encode(errors="surrogateescape"), outcome.exit_code, outcome.exceeded, self._limits)

    def judge(self, answer: str) -> Verdict | str:
        if self._disk:  # Whether the episode fails must not depend on what others did to the disk.
            self._disk.check(is_last=True)
        return changes_in(self._shell, self._home, self._git) if self._git else answer

    def close(self) -> None:
        self._shell.close()
        with self._lock:
            self._folders.close()


@cache
def _has_overlays(isolation: Isolation) -> bool:
    """Return whether episodes can share one copy of their files, each under a layer of its own changes."""
    if not isolation.own_scratch:
        return False
    folder = temporary_folder()
    try:
        write_files(folder, {"old/file": ""})
        # Before Linux 6.6, an overlay in memory mounts, but cannot replace a folder.
        job = {"kind": "command", "command": "rm -r old && mkdir old && test ! -e old/file"}
        outcome = Sandbox(isolation=isolation).run(job, Limits(seconds=60), access=Access(overlay=str(folder)))
        return outcome.exit_code == 0
    finally:
        remove_folder(folder)
