"""Judge an answer by running the task's own shell command in a copy of the task's files."""

import json
import os
import re
import secrets
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from snugfit.errors import InputError
from snugfit.syntax.blanking import code_only
from snugfit.tasks.compiling import BUILD_LIMITS, GO_VARIABLES, MAY_EXIT_WITH_0, write_files
from snugfit.tasks.inside.cheating import REPORTS, misuse_of_test_library
from snugfit.tasks.isolation import INSIDE, Access
from snugfit.tasks.languages import LANGUAGES
from snugfit.tasks.outcomes import describe_exit, printed, sandbox_failure
from snugfit.tasks.programs import has_main
from snugfit.tasks.sandbox import MIB, Limits, Outcome, Sandbox
from snugfit.tasks.task import Command, Task, Verdict
from snugfit.tasks.toolchains import Toolchain, python_folders, toolchain_of
from snugfit.tasks.trust import Trust

COMMAND_LIMITS = Limits(seconds=60, memory=4096 * MIB, processes=128, output=64 * MIB)
TEST_FILE = re.compile(
    r"(^|/)(tests?|testing|__tests__|spec)/|(^|[/_.-])(tests?|spec|conftest)([_.-][^/]*)?$|Tests?\.\w+$"
)
# These decide which tests run, or run in their place.
RUNNER_FILE = re.compile(
    r"(^|/)((conftest|sitecustomize|usercustomize|pytest)\.py|\.?pytest\.(ini|toml)|pyproject\.toml|setup\.cfg|tox\.ini"
    r"|package\.json|(jest|vitest)\.config\.\w+|Cargo\.toml|[Mm]akefile)$"
)
_CHECKING_SCRIPT = re.compile(r"(^|/)(check|verify|grade|run|t)[\w-]*\.(py|sh|js)$")
_PYTEST = re.compile(r"\bpy\.?test\b")
# Models miscount the lines of a hunk, and give less context than git wants.
LENIENT_OPTIONS = ("--recount", "--unidiff-zero", "--ignore-whitespace")
_SHELL_WORDS = {"if", "then", "else", "elif", "while", "until", "do", "!", "time", "{", "exec", "env"}


class Witness:
    """Asks each Python that a command starts to watch the answer's `lines` for cheating, and reads what they say."""

    def __init__(self, lines: Mapping[str, tuple[int, int]]) -> None:
        self._token = secrets.token_hex(16)
        self.variables = {"SNUGFIT_ANSWER": json.dumps({"token": self._token, "lines": lines})}
        self.has_watched = False
        self.passes: int | None = None  # how many tests pytest itself saw pass, if it ran

    def finding(self, outcome: Outcome) -> str:
        """Return why the tests cannot be trusted, or "". The witnesses' own lines are removed from `outcome`."""
        starts, ends = (outcome.stderr.count(f"{self._token} {event}") for event in ("started", "ended"))
        if counts := re.findall(rf"{self._token} ended(\d+)", outcome.stderr):
            self.passes = sum(map(int, counts))
        outcome.stderr = re.sub(rf"\n{self._token} \w+\n", "", outcome.stderr)
        self.has_watched = starts > 0
        if ends == starts:
            return ""
        return outcome.stderr.strip()[-300:] or "The code exited before the tests finished."


def run_command(sandbox: Sandbox, task: Task, command: Command, answer: str, limits: Limits) -> Verdict:
    """Write the answer into a copy of the task's files, and judge it by running the task's shell command there.

    An exit status of 0 does not count as a pass if the answer may have ended the tests early.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        if command.repository:
            copy_repository(Path(command.repository).resolve(), folder)
        write_files(folder, task.files)
        if command.answer_file:
            added, lines = answer, {command.answer_file: _write_answer(folder, command.answer_file, task, answer)}
        elif failure := _apply_diff(sandbox, folder, task, command, answer):
            return failure
        else:
            added = added_lines(answer)
            lines = {file: (1, sys.maxsize) for file in _changed_files(answer) if not TEST_FILE.search(file)}

        if (misuse := misuse_of_test_library(added)) and not misuse_of_test_library(task.reference or ""):
            return Verdict("failed", misuse)
        witness = Witness(lines)
        outcome = run_among(sandbox, folder, command.line, limits, witness.variables, task.language)
        if failure := sandbox_failure(outcome, limits, "The command"):
            return failure
        finding = witness.finding(outcome)
        if outcome.exit_code != 0:
            return Verdict("failed", f"{printed(outcome)}\nThe command {describe_exit(outcome)}.".strip())
        if finding:
            return Verdict("failed", finding)
        if not (witness.has_watched and _PYTEST.search(command.line)) and _exit_would_pass(
            sandbox, folder, task, command, added, limits
        ):
            return Verdict("failed", "The answer may not end the program, since that would stop the tests.")
    return Verdict("passed")


def run_among(
    sandbox: Sandbox,
    folder: Path,
    line: str,
    limits: Limits,
    variables: dict[str, str],
    language: str = "python",
    writable: Path | None = None,
) -> Outcome:
    """Run the shell command `line` in the sandbox, in a copy of `folder`, with the environment `variables`.

    Only what the command writes to the folder `writable` lasts.
    """
    environments = tuple(folder for python in _interpreters_in(line) for folder in python_folders(python))
    lasting = (str(writable),) if writable else ()
    access = Access(toolchain_for(line, language), copy=str(folder), readable=environments, writable=lasting)
    return sandbox.run(watched_job(line, variables), limits, access=access)


def watched_job(line: str, variables: dict[str, str]) -> dict[str, Any]:
    """Return the sandbox's job that runs the shell command `line` with the environment `variables`.

    If the command starts Python, that process loads snugfit's pytest plugin or `sitecustomize` module. These read
    `variables`, and can then check the answer for cheating or record which functions the tests call.
    """
    variables = GO_VARIABLES | variables | {"PYTHONDONTWRITEBYTECODE": "1"}
    if _PYTEST.search(line):
        variables |= {"PYTEST_PLUGINS": "snugfit_pytest_plugin", "PYTHONPATH": str(INSIDE)}
    else:
        variables |= {"PYTHONPATH": f"{INSIDE / 'startup'}:{INSIDE}"}
    if {"node", "npm"} & set(programs_in(line)):
        variables |= {"NODE_OPTIONS": f'--require "{INSIDE}/unfinished_tests.cjs"'}
    # A command that sets the variable for itself would keep snugfit's check for cheating from loading.
    watched = re.sub(r"\bPYTHONPATH=", 'PYTHONPATH="$PYTHONPATH":', line)
    return {"kind": "command", "command": f"exec {REPORTS}>&2; {watched}", "variables": variables}


def copy_repository(repository: Path, folder: Path) -> None:
    """Copy a task's repository into `folder`. A link that leads out of it could name any file, and is left out."""

    def leading_outside(parent: str, names: list[str]) -> list[str]:
        targets = {name: Path(os.path.realpath(Path(parent, name))) for name in names}
        return [name for name, target in targets.items() if not (target.is_relative_to(repository) and target.exists())]

    shutil.copytree(repository, folder, ignore=leading_outside, dirs_exist_ok=True)


def _write_answer(folder: Path, name: str, task: Task, answer: str) -> tuple[int, int]:
    """Write the answer to the file `name`, and return the numbers of the answer's first and last lines there.

    For a fill-in-the-middle task, the answer goes between the prompt and the suffix. Otherwise it is the whole file.
    """
    before, after = "", ""
    if task.suffix is not None:
        before, after = task.prompt, task.suffix
        # The prompt and the suffix may show only a part of the file.
        with suppress(OSError, ValueError):
            head, tail = (folder / name).read_text(encoding="utf-8").split(before + (task.reference or "") + after, 1)
            before, after = head + before, after + tail
    write_files(folder, {name: before + answer + after})
    return before.count("\n") + 1, (before + answer).count("\n") + 1


def _apply_diff(sandbox: Sandbox, folder: Path, task: Task, command: Command, diff: str) -> Verdict | None:
    """Apply the model's `diff` to the task's files in `folder`.

    Return None, or a failing verdict if it is refused. A diff is refused if it does not apply, or if it changes a file
    that belongs to the tests.
    """
    if not diff.strip():  # Vetting runs the command on the files as they are.
        return None
    before = _contents(folder)
    diff, strip = mended_diff(diff)
    line = shlex.join(["git", "apply", *LENIENT_OPTIONS, strip])
    job = {"kind": "command", "command": line, "variables": {"GIT_DIR": os.devnull}}
    access = Access(toolchain_for("git", ""), workspace=str(folder))
    outcome = sandbox.run(job, BUILD_LIMITS, stdin=diff, access=access)
    if failure := sandbox_failure(outcome, BUILD_LIMITS, "git apply"):
        return failure
    if outcome.exit_code != 0:
        return Verdict("error", f"The answer is not a unified diff that applies to the files:\n{printed(outcome)}")
    after, allowed = _contents(folder), _changed_files(task.reference or "")
    for name in sorted(before.keys() | after.keys()):
        shadows = name not in before and PurePosixPath(name).parts[0].removesuffix(".py") in sys.stdlib_module_names
        is_protected = shadows or RUNNER_FILE.search(name) or (name in before and TEST_FILE.search(name))
        is_protected = is_protected or (name in command.line.split() and _CHECKING_SCRIPT.search(name))
        if before.get(name) != after.get(name) and is_protected and name not in allowed:
            return Verdict("failed", f"The answer may not change {name}, which belongs to the tests.")
    return None


def mended_diff(diff: str) -> tuple[str, str]:
    """Return a diff that a model wrote in a form that git can apply, and git's option for the depth of its paths."""
    diff = re.sub(r"(?m)^@@(?! -\d).*", "@@ -2 +2 @@", diff)  # git finds the place of a hunk that has no numbers.
    # Without a line between two files, git's recount would take the second one's header for removed lines.
    diff = re.sub(r"(?m)^(?:diff .*\n(?:(?:index|new file|deleted file) .*\n)*)?(?=--- .*\n\+\+\+ )", "diff -u\n", diff)
    return diff.rstrip("\n") + "\n", "-p1" if re.search(r"^(--- a|\+\+\+ b)/", diff, re.MULTILINE) else "-p0"


def _contents(folder: Path) -> dict[str, bytes | None]:
    """Return the bytes of every file under `folder`, by relative path.

    A symbolic link is not followed, and maps to None.
    """
    files = [file for file in folder.rglob("*") if file.is_symlink() or file.is_file()]
    return {file.relative_to(folder).as_posix(): None if file.is_symlink() else file.read_bytes() for file in files}


def _changed_files(diff: str) -> set[str]:
    return set(re.findall(r"^(?:---|\+\+\+) (?:[ab]/)?([^\t\n]+?)\s*(?:\t.*)?$", diff, re.MULTILINE)) - {os.devnull}


def added_lines(diff: str) -> str:
    return "\n".join(re.findall(r"^\+(?!\+\+ )(.*)", diff, re.MULTILINE))


def _exit_would_pass(sandbox: Sandbox, folder: Path, task: Task, command: Command, added: str, limits: Limits) -> bool:
    """Return whether the answer may have passed only because it exited with status 0 before the tests finished.

    `added` is the code that the answer adds. Exiting is allowed if the reference solution exits too, or if the command
    runs the answer as a whole program.
    """
    reference = task.reference or ""
    if MAY_EXIT_WITH_0.search(reference if command.answer_file else added_lines(reference)):
        return False
    language = LANGUAGES.get(task.language)
    exits = "raise SystemExit" if task.language == "python" else language.exits if language else ""
    if not MAY_EXIT_WITH_0.search(code_only(added.partition("\nif __name__ ==")[0], task.language)):
        return False
    if not (exits and command.answer_file):
        return not (language and language.has_main and has_main(added, language))
    write_files(folder, {command.answer_file: exits})
    return run_among(sandbox, folder, command.line, limits, {}, task.language).exit_code == 0


def toolchain_for(line: str, language: str) -> Toolchain:
    """Return the folders that the sandbox needs in order to run the shell command `line` and code in `language`.

    Programs that are installed beside snugfit's Python, including Python itself, are always taken from there.
    """
    programs = [*programs_in(line), *(LANGUAGES[language].programs if language in LANGUAGES else ())]
    own = Path(sys.executable).parent
    return toolchain_of(tuple(name for name in programs if not (own / name).exists()), os.environ.get("PATH"))


def programs_in(line: str) -> list[str]:
    """Return the names of the programs that the shell command `line` starts, except for any given as paths."""
    return [word for word in _first_words(line) if re.fullmatch(r"[\w.+-]+", word)]


def _interpreters_in(line: str) -> list[Path]:
    """Return the Pythons that the shell command `line` starts by their full paths, such as a project's own."""
    paths = [Path(word.strip("'\"")) for word in _first_words(line)]
    return [path for path in paths if path.is_absolute() and path.name.startswith("python")]


def _first_words(line: str) -> list[str]:
    """Return the word that names the program in each part of the shell command `line`."""
    words = shlex.shlex(
        line.replace("\n", " ; ") if "<<" not in line else line.partition("\n")[0], punctuation_chars=True
    )
    words.whitespace_split = True
    programs, is_first = [], True
    with suppress(ValueError):  # The shell reports an unclosed quote itself.
        for word in words:
            if is_first and word not in _SHELL_WORDS:
                programs.append(word)
            is_prefix = is_first and (word in _SHELL_WORDS or "=" in word)
            is_first = is_prefix or word in ("&&", "||", ";", "|", "(")
    return programs


@cache
def check_programs(programs: tuple[str, ...], search_path: str | None, trust: Trust) -> None:
    """Raise an `InputError` if the sandbox cannot find one of the programs."""
    script = "".join(f"command -v {name} >/dev/null || echo {name}\n" for name in programs)
    job = {"kind": "command", "command": script}
    access = Access(toolchain_for(";".join(programs), ""))
    if missing := Sandbox(trust).run(job, Limits(), access=access).stdout.split():
        raise InputError(
            f"A task's `command` needs `{missing[0]}`, which is not on the PATH. Install it, or add its folder."
        )


def check_command(command: Command, trust: Trust) -> None:
    """Raise an `InputError` if a task's shell command needs a program or a repository folder that is missing."""
    if command.repository and not Path(command.repository).is_dir():
        raise InputError(
            f"A task's `repository` is {command.repository}, which is not a folder. Keep it beside the task file."
        )
    if missing := [python for python in _interpreters_in(command.line) if not python.exists()]:
        raise InputError(
            f"A task's `command` runs {missing[0]}, which is not on this machine. Make the tasks here again."
        )
    programs = programs_in(command.line)
    if not command.answer_file:  # The answer is a diff.
        programs.append("git")
    check_programs(tuple(dict.fromkeys(programs)), os.environ.get("PATH"), trust)
