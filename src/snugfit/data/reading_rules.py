"""The rules for reading rows that are not recipe keys. A run may keep other values than these (see runs/kept.py)."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property

from snugfit.files.secret_kinds import KEY_FILES, KINDS, SecretKind


@dataclass(frozen=True)
class Rules:
    secret_patterns: dict[str, str] | None = None  # regular expressions by name, in place of the built-in search
    key_files: str = KEY_FILES.pattern  # the names of files that exist to hold secrets
    searches_every_column: bool = True  # whether all columns are searched for secrets, and not only the trained text
    drops_eval_tasks: bool = True  # whether rows that hold a task of `eval.tasks` are not trained on
    drops_held_out_rows: bool = True  # whether rows that are also validation or test rows are not trained on
    follows_task_splits: bool = True  # whether a task whose `split` is test is not trained on
    skips_recipes: bool = True  # whether recipe files in a source tree are skipped
    limits_empty_rows: bool = True  # whether the job stops if most rows are empty
    finds_databases: bool = True  # whether a row of an SQL task gets its database, whose schema is then in its prompt
    knows_repositories_by_content: bool = True  # whether a task's repository is identified by content, not by path
    finds_gaps_in_text: bool = True  # whether infilling tokens make a gap of a row that gets no chat template
    orders_results: bool = True  # whether tool results are moved to follow their calls
    drops_equal_pairs: bool = True  # whether a preference pair whose sides have the same tokens is dropped
    splits_each_source: bool = True  # whether each of several sources gives its own part of the held-out rows
    splits_source_files: bool = True  # whether `code_split.py` chooses the held-out source files, instead of a hash

    @cached_property
    def secret_kinds(self) -> tuple[SecretKind, ...]:
        if self.secret_patterns is None:
            return KINDS
        return tuple(SecretKind(name, (), re.compile(pattern)) for name, pattern in self.secret_patterns.items())

    def digest(self) -> str:
        """Return a short hash of the rules, for the names of cached files."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:8]


DEFAULT_RULES = Rules()
