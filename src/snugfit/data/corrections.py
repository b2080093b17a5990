"""How earlier releases read rows: the fixes that changed some tokens, and the rules that their runs still follow.

If a run cannot resume because its tokens have changed, the error message lists the fixes made since the run began.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from snugfit.errors import InputError
from snugfit.files.secret_kinds import KEY_FILES, KINDS, SecretKind
from snugfit.runs import RunFolder

# Add an entry with each such correction. Each run stores the number of the rules that it follows.
_CORRECTIONS = {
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
}
RENDERING = str(max(_CORRECTIONS))


@dataclass(frozen=True)
class Rules:
    """The rules for reading rows that are not recipe keys, and that a run keeps once it has begun."""

    rendering: str = RENDERING
    secret_kinds: tuple[SecretKind, ...] = KINDS
    key_files: re.Pattern[str] = KEY_FILES
    searches_every_column: bool = True  # for secrets, and not only the text that is trained on
    drops_eval_tasks: bool = True
    drops_held_out_rows: bool = True  # from training, if `data.validation` or `data.test` has them too
    skips_recipes: bool = True  # in a source tree
    limits_empty_rows: bool = True
    knows_repositories_by_content: bool = True  # those of tasks


# These were the patterns up to number 4. Every match counted, also an example or a placeholder.
_PATTERNS_OF_4 = {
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
}
CURRENT_RULES = Rules()
_RULES_OF_4 = Rules(
    rendering="4",
    secret_kinds=tuple(SecretKind(name, (), re.compile(pattern)) for name, pattern in _PATTERNS_OF_4.items()),
    key_files=re.compile(
        r"\.env(\.(?!example|sample|template).*)?|\.netrc|\.pypirc|\.git-credentials|credentials(\.json)?"
        r"|id_(rsa|dsa|ecdsa|ed25519)|.*\.(pem|key|p12|pfx|jks|tfstate)"
    ),
    searches_every_column=False,
    drops_eval_tasks=False,
    drops_held_out_rows=False,
    skips_recipes=False,
    limits_empty_rows=False,
    knows_repositories_by_content=False,
)


def rules_for(output: str) -> Rules:
    """Return the rules that the run in the folder `output` began with, or today's if nothing is saved there."""
    run = RunFolder(Path(output))
    return rules_of(run) if run.has_weights() else CURRENT_RULES


def rules_of(run: RunFolder) -> Rules:
    with suppress(InputError):  # `train` says what is wrong with the folder, and other commands do not need it.
        if int(run.record().get("fingerprints", {}).get("rendering") or 1) <= 4:
            return _RULES_OF_4
    return CURRENT_RULES


def corrections_since(rendering: str | None) -> str:
    """Describe the fixes that are newer than version `rendering`, or return "" if there are none.

    `rendering` is the number that a run stored. It is None for the first release, which stored none.
    """
    return "; ".join(text for number, texts in _CORRECTIONS.items() if number > int(rendering or 1) for text in texts)
