"""Bring a run folder of format 1 up to date. Only this module knows what earlier releases wrote.

Releases 0.1, 0.2 and 0.3 all wrote format 1. In format 2, whatever an old run needs in order to go on as it began is
written out as plain values: in the `kept` entry of run.json (see `kept.py`), and in a checkpoint's state.json.

Reading never changes a folder, since `RunFolder` passes run.json through `upgraded_record` in memory. So a folder may
be read-only or in use, and its own release can still open it. `migrate` stores the same values once training has locked
the folder and has found that the run can go on.
"""

import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from snugfit.errors import InputError
from snugfit.files import write_json
from snugfit.runs.kept import Kept
from snugfit.runs.stored_json import json_object_or_empty
from snugfit.runs.validations import result_figures, validations_in

if TYPE_CHECKING:
    from snugfit.runs.run_folder import RunFolder

FORMAT = 2

# What each key meant before 0.3 if it was left out. `sandbox` must never be here: generated code is always isolated.
_DEFAULTS_BEFORE_0_3 = {
    "data.secrets": "warn",
    "data.overlong": "drop",
    "objective.divergence": "reverse_kl",
    "train.result": "last",
    "eval.max_new_tokens": 512,
}
_READING_BEFORE_0_3 = {
    # Every match of these counted, also an example or a placeholder.
    "secret_patterns": {
        "a private key": r"-----BEGIN [A-Z ]*PRIVATE KEY"
        r"(?:(?:(?!-----BEGIN)[\s\S])*?-----END [A-Z ]*-----|[A-Z ]*-*(?:\s+[A-Za-z0-9+/=]{16,})*)",
        "an AWS access key": r"\b(?:AKIA|ASIA)[0-9A-Z]{16}",
        "a GitHub token": r"\b(?:gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,})",
        "a GitLab token": r"\bglpat-[\w-]{20,}",
        "a Hugging Face token": r"\bhf_[A-Za-z0-9]{30,}",
        "an OpenAI or Anthropic key": r"\bsk-(?:(?:proj-|ant-)[\w-]{20,}|[A-Za-z0-9]{20,})",
        "a Stripe key": r"\b[sr]k_live_\w{16,}",
        "a Slack token": r"\bxox[abprs]-[\w-]{10,}",
        "a Google API key": r"\bAIza[\w-]{35}",
        "an npm or PyPI token": r"\b(?:npm_[A-Za-z0-9]{36}|pypi-[\w-]{50,})",
        "a JSON web token": r"\beyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}",
        "a password in a URL": r"://[\w.-]+:(?=[^\s@/]*\d)(?P<secret>[^\s@/${<]{8,})@",
        "a key or password given to a name such as api_key": r"""(?i:(?:api_?key|secret|token|password|access_?key)"""
        r"""["']?\s*[:=]\s*)["'](?=[\w+/=-]*\d)(?P<secret>[\w+/=-]{20,})["']""",
    },
    "key_files": r"\.env(\.(?!example|sample|template).*)?|\.netrc|\.pypirc|\.git-credentials|credentials(\.json)?"
    r"|id_(rsa|dsa|ecdsa|ed25519)|.*\.(pem|key|p12|pfx|jks|tfstate)",
    "searches_every_column": False,
    "drops_eval_tasks": False,
    "drops_held_out_rows": False,
    "skips_recipes": False,
    "limits_empty_rows": False,
    "knows_repositories_by_content": False,
}
# Such rows were not always misread, so a run that has them goes on with the tokens that it began with.
_READING_OF_FORMAT_1 = {
    "finds_gaps_in_text": False,
    "orders_results": False,
    "drops_equal_pairs": False,
    "finds_databases": False,
    "splits_each_source": False,
    "splits_source_files": False,
    "follows_task_splits": False,
}
# Format 1 numbered the fixes that changed some tokens, and stored the latest as `fingerprints.rendering`. That is
# missing in 0.1, 4 in 0.2, and 5 in 0.3. A run that a later release resumed has the 4 of the rules that it kept.
_FIXES = {
    2: ["how reasoning, tool calls and the ends of turns are written for some chat templates"],
    3: [
        "which turns and rows are marked as not to be trained on",
        "how text in parts, and control tokens in source code, are read",
        "which files of a folder are data",
        "how near-duplicates are found among very similar rows",
        "which rows are refused as unclear or as over a limit",
    ],
    4: ["that the files of a bare git repository are not source code"],
    5: ["that snugfit's own output, such as a run folder, is not data"],
    6: [
        "how agents' logs and rows with a gap to fill are read",
        "how quotes in tables, JSON files that hold columns, and files that are not Unicode are read",
        "how a tool result is matched with its call, and what a call gets that has no result or several",
        "that a row is refused if the chat template drops a part of it, or shows a tool result for the wrong call",
    ],
}
_SAMPLED_BLOCKS, _BLOCK_BYTES = 64, 2**14


def migrate(run: "RunFolder") -> None:
    """Rewrite a folder of format 1 as format 2. The caller must hold the folder's lock.

    Each write is atomic and only adds to a file. run.json comes last, so after a kill the folder still has format 1,
    and the next call does the rest.
    """
    if json_object_or_empty(run.record_file).get("format") != 1:
        return
    for checkpoint in run.saved_steps().values():
        state = json_object_or_empty(checkpoint / "state.json")
        # 0.1, which kept no copy of run.json there, named the weights of Qwen3.5 without the wrapper's prefix.
        if state and "record" not in state and not any(".language_model." in one for one in _tensor_names(checkpoint)):
            write_json(checkpoint / "state.json", state | {"stored_names": {"model.language_model.": "model."}})
    write_json(run.record_file, run.record())


def upgraded_record(run: "RunFolder", record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run's run.json in the present format, and refuse a format that is not known."""
    if record["format"] == FORMAT:
        return record
    if record["format"] != 1:
        raise InputError(
            f"{run.record_file} has format {record['format']}, and this snugfit reads formats 1 and {FORMAT}. "
            "Upgrade snugfit."
        )
    upgraded = record | {"format": FORMAT}
    if "fingerprints" in record:
        upgraded["kept"] = asdict(_kept_by(run, record))
    if record.get("status") == "finished" and "step" in record and "beat_start" not in record:
        # Before 0.3 the result was the last step unless `result_step` named another, and its figures were not stored.
        figures = result_figures(validations_in(run.metrics()), record.get("result_step", record["step"]))
        upgraded |= {name: value for name, value in figures.items() if value is not None}
    return upgraded


def _kept_by(run: "RunFolder", record: dict[str, Any]) -> Kept:
    # A stored recipe names every key that its release knew.
    stored = run.stored_values()
    defaults: dict[str, Any] = {}
    if stored.get("objective.name") in ("grpo", "sdpo"):  # Each step took its rows, whatever their rewards were.
        defaults["objective.select_prompts"] = False
    if "data.rows" not in stored:  # A source tree was read as plain text.
        defaults["data.rows"] = "text"
    if "tuning.quantize_experts" not in stored:  # 0.1 neither adapted nor quantized the experts of a MoE.
        defaults["tuning.quantize_experts"] = False
        if not stored.get("tuning.adapter"):
            defaults["tuning.expert_rank"] = 0
    meanings = _meaning_of_targets(run, defaults | stored)
    # The run was on the plain path. Its family may be packed now, which would draw other masks for dropout.
    if stored.get("fit.share_prefixes") and record.get("fit", {}).get("share_prefixes") is False:
        meanings["fit.plain_kernels"] = {"given": [], "value": ["packing"]}
    latest_fix = int(record["fingerprints"].get("rendering") or 1)
    missed_fixes = [text for number, texts in _FIXES.items() if number > latest_fix for text in texts]
    if latest_fix >= 5:
        return Kept(defaults, meanings, _READING_OF_FORMAT_1, missed_fixes)
    defaults |= {key: value for key, value in _DEFAULTS_BEFORE_0_3.items() if stored.get(key, value) == value}
    return Kept(defaults, meanings, _READING_BEFORE_0_3 | _READING_OF_FORMAT_1, missed_fixes)


def _meaning_of_targets(run: "RunFolder", stored: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return a `Kept.meanings` entry with an old MoE adapter's targets, if `tuning.targets` now selects others.

    `stored` holds the run's recipe values. In release 0.1, `all-linear` included a router that is a linear layer. A
    list went to peft unchanged, which takes a bare `gate_proj` to mean the stacked experts too.
    """
    if stored.get("tuning.adapter") or stored.get("tuning.expert_rank") or stored["tuning.quantize_experts"]:
        return {}
    for adapter in [*(path / "adapter" for path in run.saved_steps().values()), run.adapter]:
        targets = json_object_or_empty(adapter / "adapter_config.json").get("target_modules")
        if targets and any(re.search(r"\.(gate|router|experts)\.", name) for name in _tensor_names(adapter)):
            # Without its first part, a full name also fits the same layer inside a multimodal wrapper.
            explicit = [f"peft:{target.removeprefix('model.')}" for target in sorted(targets)]
            return {"tuning.targets": {"given": stored.get("tuning.targets"), "value": explicit}}
    return {}


def _tensor_names(folder: Path) -> list[str]:
    names = []
    for file in folder.glob("*.safetensors"):
        with suppress(SafetensorError, OSError):  # Whatever loads a damaged file reports it.
            names += safe_open(file, "numpy").keys()
    return names


def is_unmarked_recipe_cut_short(text: str) -> bool:
    """Return whether this is the start of a recipe.yaml of 0.1, which had no line to mark its end."""
    return re.match(r"model: .*\noutput: .*\nseed: \d+\ntrust_remote_code: (?![\s\S]*\n(log|push):)", text) is not None


def is_sampled_hash(fingerprint: str) -> bool:
    """Return whether `fingerprint` is a `sampled_hash`, with which releases before 0.3 identified a model's folder.

    Such a hash cannot be converted without the folder, and is also in adapters that were copied out of their runs.
    """
    return re.fullmatch("[0-9a-f]{64}", fingerprint) is not None


def sampled_hash(files: Iterable[Path]) -> str:
    """Hash the names, the sizes and some blocks of a model's files."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for start in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()
