"""Remove what is private from the small files of a model before they leave this machine."""

import json
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from snugfit.files.hub import hub_id
from snugfit.files.redacting import redact_text
from snugfit.runs import read_json_object

_TEXT_FILES = ("README.md", "Modelfile", "chat_template.jinja")


def publishable(file: Path) -> Path | bytes:
    """Return the content to upload for a model's file, without secrets or this machine's paths.

    The result is `file` itself if there is nothing to remove. Weights and vocabularies are never changed.
    """
    if file.name.endswith("config.json"):
        settings = read_json_object(file)
        public = _public(settings)
        return file if public == settings else (json.dumps(public, indent=2) + "\n").encode()
    if file.name in _TEXT_FILES or file.suffix == ".py":
        text = file.read_bytes().decode(errors="surrogateescape")
        public = redact_text(text)
        return file if public == text else public.encode(errors="surrogateescape")
    return file


def _public(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _public(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_public(inner, key) for inner in value]
    if not isinstance(value, str):
        return value
    # A folder's bare name is no substitute for its path, since a loader would take it for someone else's Hub model.
    if key.endswith(("_path", "_file", "_dir")) and _is_local(value := hub_id(value)):
        return None
    assignment = f'{key}="{value}"'  # Some secrets are known only by the name that they are given to.
    return redact_text(assignment).removeprefix(f'{key}="').removesuffix('"')


def _is_local(location: str) -> bool:
    if PurePosixPath(location).is_absolute() or PureWindowsPath(location).is_absolute():
        return True
    return location.startswith((".", "~")) or location.count("/") > 1
