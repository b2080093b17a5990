"""Turn what an agent has done to its copy of a project into a diff.

git runs inside the episode's sandbox, so no link or setting that the agent has left can reach anything else. It uses a
git folder that the agent cannot write to, so the diff is the same whatever became of `.git`.
"""

from pathlib import Path

from snugfit.tasks.environments.environment import EnvironmentEndedError
from snugfit.tasks.environments.shell import Shell
from snugfit.tasks.environments.workspace import PROJECT_FOLDER, git_variables
from snugfit.tasks.sandbox import MIB

_SECONDS = 120
_MOST_BYTES = 4 * MIB
# New files of over 1 MiB are left out, as are repositories within the project: they are never the source of a fix.
_ADD = r"""
set -e -o pipefail
cd "$TMPDIR/$FOLDER"
own=$(mktemp -d "$TMPDIR/XXXXXX")
cp "$GIT_DIR/index" "$own/index"
export GIT_INDEX_FILE=$own/index GIT_OBJECT_DIRECTORY=$own GIT_ALTERNATE_OBJECT_DIRECTORIES=$GIT_DIR/objects
# git compares times in whole seconds, and could miss a change that kept a file's size and date.
find . -path ./.git -prune -o -type f -cnewer "$GIT_DIR/index" -exec touch {} + 2>/dev/null || true
git add --update --ignore-errors 2>/dev/null || true
git ls-files -z --others --exclude-standard 2>/dev/null |
    xargs -0 bash -c '[ $# = 0 ] || find "${@/#/./}" -prune ! -type d -size -2049 -print0' bash |
    git update-index --add --replace -z --stdin 2>/dev/null
"""
_DIFF = "diff-index --cached --patch --binary --no-renames HEAD"


def changes_in(shell: Shell, home: str, git: Path) -> str:
    """Return the diff from the commit in `git` to the project's files, in the sandbox's folder `home`."""
    diff = _run(shell, home, git, f"git {_DIFF}")
    try:
        diff.encode()
    except UnicodeEncodeError:  # A file is in another encoding, so all are given as binary.
        diff = _run(shell, home, git, f"git -c diff.plain.binary=true {_DIFF}")
    if len(diff) > _MOST_BYTES:
        raise EnvironmentEndedError(f"The changes are over {_MOST_BYTES // MIB} MiB.", is_models_fault=True)
    return diff


def _run(shell: Shell, home: str, git: Path, command: str) -> str:
    variables = git_variables(git) | {"TMPDIR": home, "FOLDER": PROJECT_FOLDER}
    outcome = shell.run_alone(f"{_ADD}{command} 2>/dev/null", variables, _SECONDS)
    if outcome.exit_code != 0:
        reason = outcome.stdout[-300:].encode(errors="replace").decode().replace(home, "~").strip()
        raise EnvironmentEndedError(f"The project's files cannot be read. {reason}".strip(), is_models_fault=True)
    return outcome.stdout
