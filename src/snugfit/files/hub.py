"""Download a model's files, or one split of a data set, from the Hugging Face Hub."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from snugfit.errors import InputError
from snugfit.extras import require

_SNAPSHOT = re.compile(r"models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})")
_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py"]
_OTHER_FORMATS = ["original/*", "onnx/*", "checkpoint-*/*", "consolidated*"]


def model_file(location: str, name: str) -> Path | None:
    """Return the path of a file in a model's folder or Hub repository, or None if there is no such file."""
    from huggingface_hub import errors, hf_hub_download

    if Path(location).is_dir():
        return Path(location, name) if Path(location, name).is_file() else None
    try:
        return Path(hf_hub_download(location, name))
    except errors.EntryNotFoundError:  # Offline, this also means a file that is not in the cache.
        return None


def commit_of(location: str) -> str | None:
    """Return the commit that loading this Hub model or adapter gives now. Offline, that is the one in the cache.

    The result is None if it cannot be fetched, and for a folder, unless that is a commit's folder in the cache.
    """
    if Path(location).is_dir():
        return found["commit"] if (found := _as_snapshot(location)) else None
    with suppress(OSError, ValueError):  # Loading it will say why it cannot be fetched.
        if config := model_file(location, "config.json") or model_file(location, "adapter_config.json"):
            return config.parent.name
    return None


def newest_snapshot(name: str, asks_hub: bool) -> Path | None:
    """Return the cache's folder of a Hub model's newest commit, or None if the model has no config.json.

    Unless `asks_hub` is true, this is the newest commit that the cache knows of.
    """
    from huggingface_hub import try_to_load_from_cache

    config = model_file(name, "config.json") if asks_hub else try_to_load_from_cache(name, "config.json")
    return Path(config).parent if isinstance(config, str | Path) else None


def hub_id(location: str) -> str:
    """Return the Hub id of a commit's folder in the cache. Any other location is returned unchanged."""
    return found["name"].replace("--", "/") if (found := _as_snapshot(location)) else location


def folder_of_commit(name: str, commit: str) -> Path:
    """Return the cache's folder of one commit of a Hub model or adapter, and download what it lacks."""
    from huggingface_hub import constants, snapshot_download

    folder = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots", commit)
    try:
        snapshot_download(name, revision=commit, allow_patterns=_MODEL_FILES, ignore_patterns=_OTHER_FORMATS)
        if not any(folder.glob("*.safetensors")):
            snapshot_download(name, revision=commit, allow_patterns="*model*.bin", ignore_patterns=_OTHER_FORMATS)
    except (OSError, ValueError) as error:
        if not any(folder.glob("*.safetensors")) and not any(folder.glob("*.bin")):
            reason = str(error).strip().split("\n")[0][:300]
            raise InputError(
                f"{name} has changed on the Hub since training began with its commit {commit}, which could not be "
                f"fetched ({reason}). Check the network, or copy {folder} from the machine that began the run."
            ) from None
    return folder


def _as_snapshot(location: str) -> re.Match[str] | None:
    from huggingface_hub import constants

    path, cache = Path(location), constants.HF_HUB_CACHE
    return _SNAPSHOT.fullmatch(path.relative_to(cache).as_posix()) if path.is_relative_to(cache) else None


def load_hub_split(name: str, usual_split: str, choose: Callable[[list[str]], str]) -> Any:
    """Return one split as a `datasets.Dataset`, without downloading the others.

    `name` is owner/name, optionally followed by :CONFIG, :SPLIT or both. If `name` has no split, `choose` is given the
    data set's split names and returns one. `usual_split` is the split that `choose` prefers, and then names the cache
    folder.
    """
    datasets = require("datasets", purpose=f"{name} is not a path on this machine, and reading it from the Hub")
    repo, *parts = name.split(":")
    try:
        has_config = len(parts) > 1 or (parts and _is_config(datasets, repo, parts[0]))
        config = parts.pop(0) if has_config else None
        builder = _builder(datasets, repo, config, parts[0] if parts else usual_split)
        # Offline, the library knows only the splits that it has stored.
        splits = [str(split) for split in builder.config.data_files or builder.info.splits]
        chosen = parts[0] if parts else choose(splits)
        if chosen not in splits:
            raise InputError(f"{repo} has no split {chosen}. Write {repo}:SPLIT with one of: {', '.join(splits)}.")
        # `load_dataset(split=...)` downloads and converts every split, and only then picks one.
        if files := builder.config.data_files:
            builder.config.data_files = type(files)({chosen: files[chosen]})
        builder.download_and_prepare(verification_mode="no_checks")  # The check would miss the other splits.
        return builder.as_dataset(chosen)
    except InputError:
        raise
    except Exception as error:  # The library has no common class for a missing, gated or unreachable data set.
        reason = str(error).strip().split("\n")[0][:300]
        raise InputError(
            f"{name} is not a path on this machine, and could not be fetched from the Hugging Face Hub ({reason}). "
            "Check the name and the network; for a private data set, run `hf auth login`."
        ) from None


def _builder(datasets: Any, repo: str, config: str | None, split: str) -> Any:
    """Return a `datasets` builder. It uses the library's usual cache only if the whole data set is already there.

    Otherwise it gets a separate cache folder for this split. In the usual folder, a single split would later be
    mistaken for the whole data set.
    """
    with suppress(ConnectionError):
        whole = datasets.load_dataset_builder(repo, config)
        if Path(whole.cache_dir).is_dir():
            return whole
    return datasets.load_dataset_builder(repo, config, cache_dir=str(_split_cache(datasets, repo, split)))


def _is_config(datasets: Any, repo: str, word: str) -> bool:
    """Return whether `word`, from a name of the form owner/name:word, is a config of the data set and not a split."""
    try:
        return word in datasets.get_dataset_config_names(repo)
    except ConnectionError:
        return not _split_cache(datasets, repo, word).is_dir()


def _split_cache(datasets: Any, repo: str, split: str) -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE, "snugfit", quote(f"{repo}:{split}", safe=""))
