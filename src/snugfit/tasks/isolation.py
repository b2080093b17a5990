"""The ways of keeping a program from the user's files, processes and network, and what each lets it see."""

import os
import site
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from snugfit.tasks.toolchains import Toolchain

INSIDE = Path(__file__).resolve().parent / "inside"
_SCRATCH = "/scratch"
_SCRATCH_BYTES = 256 * 2**20
_SYSTEM = ["/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/ld.so.cache", "/etc/alternatives"]
_MACOS_SYSTEM = ["/System/Library", "/System/Cryptexes", "/System/Volumes/Preboot/Cryptexes", "/Library/Apple"]
_MACOS_SYSTEM += ["/Library/Developer", "/Library/Java", "/Applications/Xcode.app", "/private/var/select"]
_MACOS_SYSTEM += ["/private/var/db/timezone", "/opt/homebrew/Cellar", "/opt/homebrew/opt", "/opt/homebrew/lib"]
_MACOS_SYSTEM += ["/opt/homebrew/etc/openssl@3/openssl.cnf", "/private/etc/ssl/openssl.cnf"]
_DEVICES = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"]
# Runtimes read these to learn about the machine. The rest of /proc would show other programs' command lines.
_MACHINE = ["/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/sys/vm", "/sys/devices/system/cpu"]
# Programs do without these if they are missing, but stop if they exist and cannot be read.
_SETTINGS = ["/etc/ssl/openssl.cnf", "/etc/gitconfig", "/etc/mime.types", "/etc/os-release", "/etc/localtime"]
_GPU_DRIVER = ["/sys", "/proc/driver", "/proc/devices", "/proc/modules"]


@dataclass(frozen=True)
class Access:
    """The folders and devices that one sandboxed program may use, besides Python, the system and its working folder."""

    toolchain: Toolchain = field(default_factory=Toolchain)
    copy: str | None = None  # a folder that is copied into the scratch folder
    workspace: str | None = None  # a folder to use as the scratch folder, so that what is written there lasts
    readable: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()
    hidden_modules: tuple[str, ...] = ()  # Python modules whose installed copies must not be read
    gpu: bool = False
    # A folder that the scratch folder shows, and that stays unchanged: changes are kept in memory. Only bubblewrap can.
    overlay: str | None = None
    scratch_bytes: int = _SCRATCH_BYTES  # what a scratch folder in memory can hold
    outlives_thread: bool = False  # whether the program goes on after the thread that started it has ended


@dataclass(frozen=True)
class Isolation:
    """One way of isolating a program. This base class isolates nothing, and serves `sandbox=none`."""

    name: str = "subprocess"
    own_scratch: str | None = None  # the working folder, if the program has a file system of its own

    def command(self, access: Access) -> list[str]:
        """Return the words that go before the program's own command line."""
        return []

    def confinement(self, access: Access) -> dict[str, Any] | None:
        """Return the restrictions that the program lays on itself, with inside/confining.py, before the answer runs."""
        return None


@dataclass(frozen=True)
class Bubblewrap(Isolation):
    """The program gets its own file system, processes and network, from the bubblewrap executable `program`."""

    name: str = "bubblewrap"
    own_scratch: str | None = _SCRATCH
    program: str = "bwrap"
    bounds_folders: bool = True  # Before 0.7, bubblewrap cannot bound a folder's size.
    has_own_network: bool = True  # In gVisor it cannot make a network, so a filter forbids sockets instead.

    def command(self, access: Access) -> list[str]:
        words = [self.program, "--unshare-all"]
        if not self.has_own_network:
            words.append("--share-net")
        words += ["--cap-drop", "ALL", "--new-session", "--as-pid-1", "--proc", "/proc", "--dev", "/dev"]
        if not access.outlives_thread:  # To Linux, the parent is a thread.
            words.append("--die-with-parent")
        for folder, size in {
            _SCRATCH: access.scratch_bytes,
            "/tmp": _SCRATCH_BYTES,
            "/dev/shm": _SCRATCH_BYTES,
        }.items():
            words += ["--size", str(size), "--tmpfs", folder] if self.bounds_folders else ["--tmpfs", folder]
        if access.overlay:
            words += ["--ro-bind", access.overlay, f"{_SCRATCH}/lower"]
            if os.getuid() == 0:  # Root needs this to enter a user namespace. The harness then gives it up.
                words += ["--cap-add", "CAP_SETFCAP"]
        readable = _readable(access, [*filter(None, [access.copy]), *(["/sys"] if access.gpu else [])])
        for path in readable:
            words += ["--ro-bind-try", path, path]
        for path in _hidden(access, readable):
            words += ["--tmpfs", path, "--remount-ro", path] if Path(path).is_dir() else ["--ro-bind", os.devnull, path]
        for path in access.writable:
            words += ["--bind", path, path]
        if access.workspace:
            words += ["--bind", access.workspace, _SCRATCH]
        if access.gpu:
            words += [word for device in gpu_devices() for word in ("--dev-bind", device, device)]
        return [*words, "--chdir", _SCRATCH, "--remount-ro", "/dev", "--remount-ro", "/"]

    def confinement(self, access: Access) -> dict[str, Any] | None:
        return None if self.has_own_network else {"way": "sockets", "libraries": _library_folders()}


@dataclass(frozen=True)
class SelfConfined(Isolation):
    """The program asks the kernel to confine it: `name` is "landlock" on Linux, and "seatbelt" on macOS."""

    def confinement(self, access: Access) -> dict[str, Any]:
        system = _MACOS_SYSTEM if self.name == "seatbelt" else [*_MACHINE, *_SETTINGS]
        writable = [*_DEVICES, *access.writable]
        if access.gpu:
            system, writable = [*system, *_GPU_DRIVER], [*writable, *gpu_devices()]
        readable = _readable(access, system)
        return {
            "way": self.name,
            "libraries": _library_folders(),
            "readable": readable,
            "hidden": _hidden(access, readable),
            "writable": writable,
        }


def candidates(bubblewrap: str | None) -> Iterator[Isolation]:
    """Yield the ways of isolating that may work here, best first. `bubblewrap` is its executable, if there is one."""
    if bubblewrap:
        for has_own_network in (True, False):
            for bounds_folders in (True, False):
                yield Bubblewrap(program=bubblewrap, bounds_folders=bounds_folders, has_own_network=has_own_network)
    yield SelfConfined("seatbelt" if sys.platform == "darwin" else "landlock")


def gpu_devices() -> list[str]:
    return [str(path) for pattern in ("nvidia*", "dxg") for path in Path("/dev").glob(pattern)]


def package_folders() -> list[str]:
    return [folder for folder in sys.path if folder in {*site.getsitepackages(), site.getusersitepackages()}]


def _library_folders() -> list[str]:
    return [folder for folder in sys.path if Path(folder).is_absolute()]


def _readable(access: Access, others: list[str]) -> list[str]:
    """Return what a program may read: the system, Python, its toolchain and the paths `others`."""
    paths = list(_system_and_python())
    for path in [*package_folders(), *access.toolchain.shown, *access.readable, *others]:
        if not any(f"{path}/".startswith(f"{parent}/") for parent in paths):
            paths.append(path)
    return paths


def _hidden(access: Access, readable: list[str]) -> list[str]:
    """Return the files and folders below `readable` in which the modules that `access` hides are installed."""
    paths: list[Path] = []
    for module in access.hidden_modules:
        for folder in (folder for path in readable for folder in _package_folders_in(path)):
            paths += filter(Path.exists, [folder / module, file := folder / f"{module}.py"])
            if file in paths:
                paths += folder.glob(f"__pycache__/{module}.*.pyc")
    return list(map(str, paths))


@cache
def _package_folders_in(path: str) -> list[Path]:
    return [Path(path)] if path.endswith("-packages") else list(Path(path).glob("python*/*-packages"))


@cache
def _system_and_python() -> tuple[str, ...]:
    # Container images often keep the user's project in /usr/src or in a folder of its own there.
    system = [f"/usr/{part}" for part in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")]
    system += [str(path) for path in Path("/usr/local").glob("*") if path.name != "src" and path.is_dir()]
    system += [*_SYSTEM, *map(str, Path("/usr").glob("*-linux-*"))]
    # Only these parts of Python's prefix are shown, because the prefix may be a project or home folder.
    parts = ("bin", "lib", "lib64", "include", "pyvenv.cfg", "Python", "Resources")
    prefixes = dict.fromkeys([sys.base_prefix, os.path.realpath(sys.base_prefix), sys.prefix])
    python = [f"{prefix}/{part}" for prefix in prefixes for part in parts]
    own = [path for path in [*python, str(INSIDE)] if not any(Path(path).is_relative_to(one) for one in system)]
    return tuple(path for path in [*system, *own] if Path(path).exists())
