"""Record what `prepare` does to the rows, so that the user is told of every row that is dropped or changed."""

from collections import Counter
from dataclasses import dataclass, field

from snugfit.data.examples import ColumnsError
from snugfit.errors import InputError
from snugfit.files.redacting import redact_text

# These are the filters, in the order in which the manifest lists them. Each has its reason for dropping a row, and
# the advice to give if it has dropped every row.
FILTERS = {
    "bad_rows": ("being unreadable", "Correct the rows."),
    "merge_filter": ("being a merge", ""),
    "first_commit_filter": ("being a first commit, with no code before it", "Give a clone that has more commits."),
    "bot_filter": ("being the commit of a bot", ""),
    "generated_filter": ("changing only generated, vendored, binary, data or key files", ""),
    "huge_commit_filter": ("being a huge commit", "Give a repository with smaller commits."),
    "no_edit_filter": ("having no small edit to code that could be predicted", "Give a clone that has more commits."),
    "where_filter": ("not meeting data.where", "Change data.where."),
    "split_filter": ("being a task of another `split`", "Give data.train tasks whose `split` is train."),
    "secret_filter": (
        "seeming to hold a secret (data.secrets)",
        "Set data.secrets=redact, and give text instead of tokens.",
    ),
    "empty_filter": ("having no prompt or no answer", "Check the columns, and that chats have an assistant turn."),
    "dedup": ("repeating an earlier row (data.dedup)", ""),
    "held_out_filter": ("being in data.validation or data.test too", "Give those keys other rows than data.train."),
    "decontamination": (
        "holding a task of eval.tasks or data.decontaminate",
        "A score on tasks that were trained on proves nothing. Give eval.tasks other tasks than the training rows, or "
        "leave it out.",
    ),
    "prompt_length_filter": ("having a prompt over data.max_prompt_length", "Raise data.max_prompt_length."),
    "max_length_filter": ("not fitting data.max_length", "Raise data.max_length, so that the answers fit."),
    "output_length_filter": ("having an answer over data.max_completion_length", "Raise data.max_completion_length."),
    "equal_pair_filter": (
        "having a chosen and a rejected answer that do not differ as tokens, within data.max_length",
        "Raise data.max_length, or give pairs that differ in more than the whitespace that the chat template trims.",
    ),
}
# Few jobs use these filters, so the manifest has a count for one only if it has dropped a row.
_RARE_FILTERS = [*list(FILTERS)[1 : list(FILTERS).index("empty_filter")], "held_out_filter", "equal_pair_filter"]
_MOST_LISTED = 1000  # bad rows, and secrets
_MOST_REMARKS = 100  # Remarks quote the rows' keys, so odd data could have a different one for each row.
_OTHER_REMARKS = f"have warnings beyond the first {_MOST_REMARKS} kinds, which are not listed"


@dataclass
class DataReport:
    """Collects counts and warnings while the data is prepared. They end up in the manifest."""

    skips_bad_rows: bool = False
    loaded: int = 0
    bad_rows: list[str] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)
    skipped_files: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    _remarks: Counter[str] = field(default_factory=Counter)
    _firsts: dict[str, str] = field(default_factory=dict)
    _warnings: dict[str, None] = field(default_factory=dict)

    def warn(self, message: str) -> None:
        self._warnings.setdefault(redact_text(message))

    def remark(self, place: str, *predicates: str) -> None:
        """Count the row at `place` towards one warning for each predicate.

        A predicate is the end of the warning's sentence, such as "have no answer" in "3 of 10 rows have no answer".
        """
        counted = set()
        for predicate in predicates:
            is_listed = predicate in self._remarks or len(self._remarks) < _MOST_REMARKS
            if (key := predicate if is_listed else _OTHER_REMARKS) not in counted:
                counted.add(key)
                self._remarks[key] += 1
                self._firsts.setdefault(key, place)

    def drop(self, stage: str, place: str) -> None:
        """Count the row at `place` as dropped. `stage` names the filter that dropped it, and is a key of `FILTERS`."""
        self.dropped[stage] += 1
        self._firsts.setdefault(stage, place)

    def reject(self, place: str, problem: Exception) -> None:
        """Stop the job because of a bad row, or count the row if `data.bad_rows` is skip."""
        message = redact_text(f"{place}: {problem}")  # It may quote the row.
        if not self.skips_bad_rows:
            affects_all_rows = isinstance(problem, ColumnsError) and self.loaded == 1
            advice = "" if affects_all_rows else "\nCorrect this, or set data.bad_rows=skip to leave such rows out."
            raise InputError(f"{message}.{advice}")
        self.drop("bad_rows", message)
        if len(self.bad_rows) < _MOST_LISTED:
            self.bad_rows.append(message)

    def list_secrets(self, place: str, found: dict[str, str]) -> None:
        """List the secrets of the row at `place`. `found` has the kind and the turn of each, never its value."""
        if len(self.secrets) < _MOST_LISTED:
            self.secrets += [f"{place}: {kind} in {part}" for kind, part in found.items()]

    def counts(self) -> dict[str, int]:
        """Return how many rows were loaded, and how many are left after each filter."""
        counts = {"loaded": self.loaded}
        left = self.loaded
        for stage in FILTERS:
            left -= self.dropped[stage]
            if self.dropped[stage] or stage not in _RARE_FILTERS:
                counts[f"after_{stage}"] = left
        return counts

    def warnings(self) -> list[str]:
        """Return all warnings so far, including the counts of rows that were passed to `drop` and `remark`."""
        counted = [
            (count, f"{'is' if count == 1 else 'are'} dropped for {why}", stage)
            for stage, (why, _) in FILTERS.items()
            if (count := self.dropped[stage])
        ]
        counted += [(count, predicate, predicate) for predicate, count in self._remarks.items()]
        lines = [f"{n} of {self.loaded} rows {what}. The first is {self._firsts[key]}." for n, what, key in counted]
        return [*self._warnings, *map(redact_text, lines)]
