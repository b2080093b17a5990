"""Import the optional libraries that only some jobs need, and report the versions of the main ones."""

import importlib
import importlib.util
from importlib import metadata
from types import ModuleType

from snugfit.errors import InputError


def library_versions() -> dict[str, str]:
    """Return the version of each installed library that can affect a run's results."""
    names = ("snugfit", "torch", "transformers", "peft", "bitsandbytes")
    # Of several copies on the path, Python imports the first.
    firsts = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    return {name: found.version for name, found in firsts.items() if found}


def require(module: str, *, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional library, or raise an `InputError` that says how to install it.

    `package` is the library's name for pip, if that differs from `module`.
    """
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{purpose} needs {module}, which is not installed. Run: pip install {package or module}")
    return importlib.import_module(module)
