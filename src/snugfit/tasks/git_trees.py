"""Keep versions of a project as git trees: make them, patch them, compare them, and store them."""

import hashlib
import os
import subprocess
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from snugfit.tasks.environments.janitor import remove_folder, temporary_folder

FILE, PROGRAM, LINK = "100644", "100755", "120000"  # git's modes
# Files are written byte for byte, whatever the project's .gitattributes asks for.
_ATTRIBUTES = "* -text -eol -ident -filter -working-tree-encoding !diff\n"
# The last variable bounds the memory that a binary patch can ask for.
_ENVIRONMENT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "LC_ALL": "C", "GIT_ALLOC_LIMIT": "512m"}


class Entry(NamedTuple):
    mode: str
    blob: str  # the id of the file's content


Files = dict[str, Entry]  # by path


class GitError(OSError):
    """A git command failed. The message is git's own."""


class Trees:
    """A scratch git repository in `folder`, which can also read the objects of a `store`. Threads may share it.

    Only the store's objects are used. Its settings could name programs for git to run.
    """

    def __init__(self, folder: Path, store: str | None = None) -> None:
        self.folder = folder
        _write_bare_repository(folder)
        (folder / "info").mkdir()
        (folder / "info" / "attributes").write_text(_ATTRIBUTES, encoding="utf-8")
        if store:
            (folder / "objects" / "info").mkdir()
            (folder / "objects" / "info" / "alternates").write_bytes(os.fsencode(Path(store, "objects").absolute()))

    def files(self, tree: str) -> Files:
        return files_in_listing(self._git("ls-tree", "-r", "-z", tree))

    def content(self, blob: str) -> bytes:
        return self._git("cat-file", "blob", blob)

    def add(self, content: bytes) -> str:
        """Store the content of a file, and return its id. Starting git for each file would take far longer."""
        whole = b"blob %d\0%s" % (len(content), content)
        blob = hashlib.sha1(whole, usedforsecurity=False).hexdigest()
        if not (path := self.folder / "objects" / blob[:2] / blob[2:]).exists():
            path.parent.mkdir(exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as partial:
                partial.write(zlib.compress(whole, 1))
            Path(partial.name).replace(path)
        return blob

    def tree_of(self, files: Files) -> str:
        """Return the id of the tree with these files. If a path is both a file and a folder, the later one wins."""
        listing = b"".join(os.fsencode(f"{mode} {blob}\t{name}\0") for name, (mode, blob) in files.items())
        with self._index() as index:
            self._git("update-index", "--replace", "-z", "--index-info", given=listing, variables=index)
            return self._git("write-tree", variables=index).decode().strip()

    def patched(self, tree: str, diff: str, *options: str) -> str:
        """Return the id of `tree` with `diff` applied, using the `options` of `git apply`."""
        with self._index() as index:
            self._git("read-tree", tree, variables=index)
            given = diff.encode(errors="replace")
            self._git("apply", "--cached", "--whitespace=nowarn", *options, given=given, variables=index)
            return self._git("write-tree", variables=index).decode().strip()

    def diff(self, old: str, new: str, context: int = 3) -> str:
        words = ("-c", "core.quotePath=false", "diff-tree", "--binary", f"--unified={context}", old, new)
        return self._git(*words).decode(errors="surrogateescape")

    def write_changes(self, old: str, new: str, folder: Path) -> None:
        """Change the files in `folder`, which are those of the tree `old`, into those of `new`."""
        fields = self._git("diff-tree", "-r", "-z", "--name-status", old, new).split(b"\0")
        statuses = dict(zip(fields[1::2], fields[::2], strict=False))
        for name in (name for name, status in statuses.items() if status == b"D"):
            (folder / os.fsdecode(name)).unlink()
        written = b"".join(name + b"\0" for name, status in statuses.items() if status != b"D")
        with self._index() as index:
            self._git("read-tree", new, variables=index)
            self._git(
                "checkout-index",
                "--force",
                "-z",
                "--stdin",
                given=written,
                variables=index | {"GIT_WORK_TREE": str(folder)},
            )

    def write_store(self, trees: Iterable[str], folder: Path) -> None:
        """Make the empty `folder` a bare repository with these trees, and with no commit."""
        listing = "".join(f"040000 tree {tree}\t{tree}\n" for tree in sorted(set(trees)))
        root = self._git("mktree", given=listing.encode())
        _write_bare_repository(folder)
        (folder / "objects" / "pack").mkdir()
        (folder / "refs" / "tasks").write_bytes(root)  # This keeps `git gc` from removing the trees.
        # Given a file's name, pack-objects would rename its own file, which fails from one disk to another.
        pack = self._git("pack-objects", "--revs", "--threads=1", "-q", "--delta-base-offset", "--stdout", given=root)
        self._git(
            "index-pack", "--stdin", given=pack, variables={"GIT_OBJECT_DIRECTORY": str(folder.absolute() / "objects")}
        )

    @contextmanager
    def _index(self) -> Iterator[dict[str, str]]:
        with tempfile.TemporaryDirectory(dir=self.folder) as name:
            yield {"GIT_INDEX_FILE": f"{name}/index"}

    def _git(self, *words: str, given: bytes = b"", variables: dict[str, str] | None = None) -> bytes:
        variables = (
            (variables or {}) | _ENVIRONMENT | {"PATH": os.environ.get("PATH", os.defpath), "GIT_DIR": str(self.folder)}
        )
        done = subprocess.run(
            ["git", *words], input=given, capture_output=True, env=variables, cwd=self.folder, check=False
        )
        if done.returncode:
            raise GitError(done.stderr.decode(errors="replace").strip())
        return done.stdout


@contextmanager
def scratch_trees(store: str | None = None) -> Iterator[Trees]:
    folder = temporary_folder()
    try:
        yield Trees(folder, store)
    finally:
        remove_folder(folder)


def files_in_listing(listing: bytes) -> Files:
    """Read what `git ls-tree -r -z` prints. Submodules are left out."""
    records = (os.fsdecode(record).split("\t", 1) for record in listing.split(b"\0") if record)
    described = {name: description.split() for description, name in records}
    return {name: Entry(mode, blob) for name, (mode, kind, blob) in described.items() if kind == "blob"}


def _write_bare_repository(folder: Path) -> None:
    for name in ("objects", "refs"):
        (folder / name).mkdir(parents=True)
    (folder / "HEAD").write_text("ref: refs/heads/main\n", encoding="utf-8")
