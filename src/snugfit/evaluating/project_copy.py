"""Save the copy of a Python project in which its tasks' tests run, so that later edits cannot break the tasks."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from snugfit.data.repository import files_with_reasons
from snugfit.errors import InputError
from snugfit.evaluating.project_settings import METADATA_FOLDER, missing_metadata
from snugfit.files import new_folder
from snugfit.tasks.compiling import write_files
from snugfit.tasks.sandbox import MIB

_MOST_BYTES = 100 * MIB
_NOT_THE_PROJECT = re.compile(r"(^|/)(\.[^/]+|site-packages|node_modules|__pycache__)/|^(build|dist)/")


def save_copy(repository: Path, out: Path, python: Path | None) -> Path:
    """Copy the files of `repository` that its tests may need to a hidden folder beside the task file `out`.

    Return that folder. `python` is the interpreter that will run the tests, or None for snugfit's own.
    """
    files = files_for_tests(repository, out)
    added = metadata_files(files, python)
    digest = hashlib.sha256(repr(added).encode())
    for name, path in files.items():
        digest.update(os.fsencode(name) + b"\0" + path.read_bytes())

    def fill(folder: Path) -> None:
        for name, path in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, folder / name)
        write_files(folder, added)

    return new_copy(out, digest.hexdigest(), fill)


def new_copy(out: Path, digest: str, fill: Callable[[Path], None]) -> Path:
    """Return the hidden folder beside the task file `out` whose content has this `digest`. `fill` writes a new one."""
    copy = out.with_name(f".repository-{digest[:12]}")
    if not copy.exists():
        with new_folder(copy) as partial:
            fill(partial)
            (partial / ".gitignore").unlink(missing_ok=True)
            write_files(partial, {".gitignore": "*\n"})  # This keeps the copy out of commits and of training data.
    return copy


def metadata_files(files: dict[str, Path], python: Path | None) -> dict[str, str]:
    """Return the files to add to a copy of the project, which stand in for installing it."""
    return {f"{METADATA_FOLDER}/{name}": text for name, text in missing_metadata(files, python).items()}


def files_for_tests(repository: Path, out: Path) -> dict[str, Path]:
    """Map the name of each file in the copy to its original. A link within the project gets its content."""
    files, links = {}, {}
    for path, reason in files_with_reasons(repository):
        name, is_module = path.relative_to(repository).as_posix(), path.suffix in (".py", ".so")
        if path == out or _NOT_THE_PROJECT.search(name):
            continue
        if path.is_symlink():
            links[name] = Path(os.path.realpath(path))
        # Git often ignores a generated version.py, and tests often hold made-up keys.
        elif reason not in ("link", "large", "unreadable") and (is_module or reason not in ("ignored", "secret")):
            files[name] = path
    linked = {
        Path(name, path.relative_to(target)).as_posix(): path
        for name, target in links.items()
        if not (repository / name).is_relative_to(target)
        for path in files.values()
        if path.is_relative_to(target)
    }
    files |= linked
    if sum(path.stat().st_size for path in files.values()) > _MOST_BYTES:
        raise InputError(
            f"{repository} is over {_MOST_BYTES // MIB} MiB, and is copied for each answer. Name a part of it."
        )
    return files
