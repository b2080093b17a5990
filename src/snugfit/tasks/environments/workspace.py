"""Lend out copies of a project's files, to agents and to the tests that judge them.

Writing thousands of files is slow, so a copy is used again. When it comes back, all that was changed in it is removed,
and git then writes only the files that the next borrower lacks. git never runs here on what an agent has written.
"""

import os
import shutil
import stat
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from snugfit.tasks.environments.disk import disk_bytes, size_of
from snugfit.tasks.environments.janitor import remove_folder, temporary_folder
from snugfit.tasks.task import Project

PROJECT_FOLDER = "project"
_MOST_IDLE = 64
# Every file and the commit have this time, so that it neither differs between runs nor points to a planted bug.
FILE_TIME = 1_700_000_000
GIT_TIMES = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), f"{FILE_TIME} +0000")
_GIT_FILES = {
    "HEAD": "ref: refs/heads/main\n",
    # Files stay as they are stored, whatever the project's own attributes say.
    "info/attributes": "* -text -filter -ident -working-tree-encoding diff=plain\n",
    "info/exclude": "__pycache__/\n.pytest_cache/\nnode_modules\n",
}
_GIT_CONFIG = "[user]\nname = agent\nemail = agent@localhost\n[gc]\nauto = 0\n[core]\nrepositoryformatversion = "


class Workspace:
    """A copy of a project. `files` is its root, and is the only entry of the folder `home`.

    `git` is a git folder outside `home`. If the copy has a `.git`, both hold one commit, with just these files.
    """

    def __init__(self, store: str) -> None:
        self.store, self.folder = store, temporary_folder()
        self.home, self.git = self.folder / "home", self.folder / "git"
        self.files = self.home / PROJECT_FOLDER
        self.tree, self.borrowers, self.is_shared = "", 0, False
        self.size = 0  # the bytes that `home` takes when it is lent
        self._packed_tree, self._is_filled = "", False
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._lock = threading.Lock()

    def fill(self, *, with_git: bool) -> None:
        """Write the files of `tree` that are missing or different, unless another borrower has done so."""
        with self._lock:
            if self._is_filled:
                return
            if not self.git.exists():
                self._make_git_folder()
            self.files.mkdir(parents=True, exist_ok=True)
            self._git("read-tree", "--reset", "-u", self.tree)
            if with_git:
                (self.files / ".git").mkdir()
            is_new, self._stamps, self.size = not self._stamps, {}, 0
            self._settle(str(self.home), is_new=is_new)
            self._git("update-index", "-q", "--refresh")
            if with_git:
                self._pack()
                shutil.copytree(self.git, self.files / ".git", dirs_exist_ok=True)
                os.utime(self.files / ".git", (FILE_TIME, FILE_TIME))
                del self._stamps[str(self.files / ".git")]
                self.size += size_of(self.git)
            self._is_filled = True

    def clean(self) -> None:
        """Remove all that was added or changed since `fill`. Nothing may be running in the copy."""
        self._is_filled = False
        self.home.chmod(self._stamps[str(self.home)][0])
        folders = [str(self.home)]
        for folder in folders:
            for entry in list(os.scandir(folder)):
                is_intact = self._stamps.get(entry.path) == _stamp(entry.stat(follow_symlinks=False))
                if entry.is_dir(follow_symlinks=False):
                    (folders.append if is_intact else remove_folder)(entry.path)
                elif not is_intact:
                    os.unlink(entry.path)  # noqa: PTH108

    def _settle(self, folder: str, *, is_new: bool) -> None:
        """Make `folder` look the same whatever it held before, and record the state of all that is in it."""
        if not is_new and os.lstat(folder).st_mtime != FILE_TIME:
            _enter_in_order(folder, self.folder / "moving")
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                self._settle(entry.path, is_new=is_new)
                continue
            if (status := entry.stat(follow_symlinks=False)).st_mtime != FILE_TIME:
                os.utime(entry.path, (FILE_TIME, FILE_TIME), follow_symlinks=False)
                status = os.lstat(entry.path)
            self._stamps[entry.path] = _stamp(status)
            self.size += disk_bytes(status)
        os.utime(folder, (FILE_TIME, FILE_TIME))
        self._stamps[folder] = _stamp(status := os.lstat(folder))
        self.size += disk_bytes(status)

    def _make_git_folder(self) -> None:
        for name in ("info", "objects", "refs/heads"):
            (self.git / name).mkdir(parents=True)
        version = "1\n[extensions]\nobjectformat = sha256\n" if len(self.tree) == 64 else "0\n"
        for name, text in (_GIT_FILES | {"config": _GIT_CONFIG + version}).items():
            (self.git / name).write_text(text)

    def _pack(self) -> None:
        """Leave one commit in `git`, with the objects of `tree` and no others."""
        if self._packed_tree == self.tree:
            return
        shutil.rmtree(self.git / "objects")
        (self.git / "objects/pack").mkdir(parents=True)
        commit = self._git("commit-tree", "-m", "Start", self.tree)
        options = ("-q", "--revs", "--window=0", "--compression=1", "--delta-base-offset")
        self._git("pack-objects", *options, str(self.git / "objects/pack/pack"), given=commit)
        (self.git / "refs/heads/main").write_bytes(commit)
        self._packed_tree = self.tree

    def _git(self, *words: str, given: bytes = b"") -> bytes:
        """Run git without the user's settings. It reads the store through a variable, which leaves no trace."""
        quoted = self.store.replace("\\", "\\\\").replace('"', '\\"')
        variables = git_variables(self.git) | {"PATH": os.environ.get("PATH", os.defpath)}
        variables |= {"GIT_ALTERNATE_OBJECT_DIRECTORIES": f'"{quoted}/objects"'} | GIT_TIMES
        command = ["git", "-c", "core.fsync=none", *words]
        done = subprocess.run(command, input=given, capture_output=True, cwd=self.files, env=variables, check=False)
        if done.returncode:
            raise OSError(f"git cannot copy the project from {self.store}: {done.stderr.decode(errors='replace')}")
        return done.stdout


_workspaces: list[Workspace] = []  # The one that was borrowed longest ago is first.
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workspaces.clear)


@contextmanager
def workspace_of(project: Project, *, with_git: bool = False, is_shared: bool = False) -> Iterator[Workspace]:
    """Lend a fresh copy of the project's files. Raise an `OSError` if it cannot be made.

    Borrowers who only read it can share one, with `is_shared`. All that runs in it must end before the context does.
    """
    workspace = _borrow(project, is_shared=is_shared)
    is_sound = False
    try:
        workspace.fill(with_git=with_git)
        is_sound = True
        yield workspace
    finally:
        _give_back(workspace, is_sound=is_sound)


def git_variables(git: Path) -> dict[str, str]:
    """Return the variables with which git works on the current folder, and takes its settings only from `git`."""
    return {"GIT_DIR": str(git), "GIT_WORK_TREE": ".", "GIT_CONFIG_NOSYSTEM": "1"}


def _borrow(project: Project, *, is_shared: bool) -> Workspace:
    with _lock:
        own = [one for one in _workspaces if one.store == project.store]
        idle = [one for one in own if not one.borrowers]
        shared = [one for one in own if one.is_shared] if is_shared else []
        same = [one for one in shared + idle if one.tree == project.tree]
        if same or idle:
            _workspaces.remove(workspace := (same or idle)[0])
        else:
            workspace = Workspace(project.store)
        _workspaces.append(workspace)
        workspace.tree, workspace.is_shared = project.tree, is_shared
        workspace.borrowers += 1
        return workspace


def _give_back(workspace: Workspace, *, is_sound: bool) -> None:
    with _lock:
        if workspace.borrowers > 1:
            workspace.borrowers -= 1
            return
        workspace.is_shared = False
    # Only Linux lets the sandbox find every process. Elsewhere one could live on, and change the next borrower's files.
    is_sound = is_sound and sys.platform == "linux"
    try:
        if is_sound:
            workspace.clean()
    except OSError:
        is_sound = False
    with _lock:
        workspace.borrowers = 0
        unwanted = [one for one in _workspaces if not one.borrowers][:-_MOST_IDLE] if is_sound else [workspace]
        _workspaces[:] = [one for one in _workspaces if one not in unwanted]
    for one in unwanted:
        remove_folder(one.folder)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """Return what tells whether a file or folder was changed. No program can set the time of a file's last change."""
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode,)
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _enter_in_order(folder: str, elsewhere: Path) -> None:
    """Enter a folder's entries anew, in git's order. On many file systems, `find` and `grep` list them by age."""
    entries = [(entry.name + "/" * entry.is_dir(follow_symlinks=False), entry.path) for entry in os.scandir(folder)]
    for _, path in sorted(entries, key=lambda entry: (entry[0] == ".git/", entry[0])):
        Path(path).rename(elsewhere).rename(path)
