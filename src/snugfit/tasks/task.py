"""A task is a prompt and a way to check answers to it. A verdict is the result of checking one answer."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

MOST_FEEDBACK = 2000  # characters
Status = Literal["passed", "failed", "error", "timeout", "grader_error"]
# How an answer was judged. From a separate process it cannot reach the tests, and as text it is not run at all.
Kind = Literal["separate_process", "same_process", "text"]


@dataclass(frozen=True)
class Calls:
    """Calls of one Python function, each with the result that it must give.

    A case is the list of arguments and the result, both as JSON. With a `reference`, that program gives the results.
    """

    function: str
    cases: Iterable[tuple[str, str]]
    owner: str = ""  # If the answer defines a class of this name, the function is a method of it.
    reference: str = ""
    oracle: str = "equal"  # the function of inside/call_oracles.py that compares results
    tolerance: float | None = None
    # For each argument, its types from the outermost inwards, as in "list tuple". The last applies to the rest too.
    argument_types: tuple[str, ...] = ()
    seconds: float | None = None  # the processor time of one call, or four times the reference's if that is more


@dataclass(frozen=True)
class Tests:
    """A task's Python tests.

    After the answer is imported, `statements` run in order, then any `calls`, and then pytest runs `test_names`.
    """

    statements: tuple[str, ...]
    names: frozenset[str]  # the names that the answer must define
    setup: str = ""  # code that runs before the answer, in the same module
    from_setup: frozenset[str] = frozenset()  # the names that the tests take from `setup`
    lent: tuple[str, ...] = ()  # the classes and functions that the tests define for the answer to use
    test_names: tuple[str, ...] = ()
    uses_pytest: bool = False  # whether pytest or unittest takes part
    modules: tuple[str, ...] = ()  # the libraries that the tests import
    shares_process: bool = False  # whether the tests do more than call the answer with plain data
    shares_module: bool = False  # whether they run in the answer's own module, as if they followed it in one file
    calls: Calls | None = None
    flaw: str = ""  # why a part of the tests can never fail, if there is such a part
    seconds: float | None = None  # a time limit to use instead of the default
    memory: int | None = None  # a limit in bytes to use instead of the default


@dataclass(frozen=True)
class ProgramTests:
    """A task's tests in a language other than Python. Their `source` is appended to the answer to make one program."""

    source: str
    preamble: str = ""  # imports that go before the answer


@dataclass(frozen=True)
class Stdio:
    """A task's test cases for a whole program.

    Each is a pair of its standard input and the output that it must print.
    """

    cases: Iterable[tuple[str, str]]
    tolerance: float | None = None  # how far any number may be off; by default, only one with a decimal point may be
    setup: str = ""  # Python that runs before the program, in its module
    ignores_layout: bool = False  # whether neither the spaces in a line nor the spelling of a number matter


@dataclass(frozen=True)
class Kernel:
    """A check for a GPU kernel task: the answer must rewrite the PyTorch module in `source` with Triton kernels.

    `entry_point` is the name of the module's class. The answer's class must have that name with "New" appended.
    """

    source: str
    entry_point: str


@dataclass(frozen=True)
class Query:
    """A check for an SQL task: the answer must return the same rows as the task's known correct query.

    The tables are those that the SQL `setup` creates, or those in the SQLite file `database`, which is only read.
    """

    setup: str = ""
    database: str = ""
    ignores_column_order: bool = False
    compares_sets: bool = False  # whether neither the order of rows nor repeated rows matter


@dataclass(frozen=True)
class Command:
    """A check that runs the shell command `line`, and passes the answer if that exits with status 0.

    First the answer is written to `answer_file`, or applied to the task's files as a diff if that is None.
    """

    line: str
    answer_file: str | None
    repository: str | None = None  # a folder that the command gets a copy of, beneath the task's files


@dataclass(frozen=True)
class Project:
    """The files that an agent starts from, and what is needed to run them."""

    store: str  # a bare git repository, which also holds the answers, so the sandbox must never show it
    tree: str  # the id of the git tree in `store` that holds the files
    command: str  # the shell command that runs the tests, with {report} where it names its JUnit XML file
    python: str = ""  # the full path of the project's interpreter, or "" for snugfit's own
    import_roots: tuple[str, ...] = ()  # the folders, besides the root, from which Python imports the project's code
    dependencies: tuple[str, ...] = ()  # the full paths of folders node_modules, which are linked at the root


@dataclass(frozen=True)
class ProjectTests:
    """A check for a change to a project. The answer is a diff, and the project's tests judge the source that results.

    Tests are named as in their JUnit XML report.
    """

    project: Project
    fail_to_pass: tuple[str, ...]  # the tests that the answer must make pass
    pass_to_pass: tuple[str, ...] = ()  # the tests that must keep passing
    tests_tree: str = ""  # the tree from which the tests and their settings are taken, if it is not the project's
    seconds: float | None = None  # how long the tests take with the reference, if that is known


@dataclass(frozen=True)
class HarborTask:
    """A task in Harbor's layout. The tests in its `folder` judge the environment that the agent leaves behind."""

    folder: str


@dataclass(frozen=True)
class Exact:
    """A check that runs nothing: the answer must be the same text as the task's known solution, `Task.reference`."""


@dataclass(frozen=True)
class Edit(Exact):
    """A check for a next edit. The model continues the prompt with a new form of the window of code `current`."""

    SEPARATOR: ClassVar = "<|file_sep|>"
    STOPS: ClassVar = (SEPARATOR, "</s>")  # Zed cuts an answer at these.

    current: str


@dataclass(frozen=True)
class UserCheck:
    """The user's function at `location`, which is file.py:name, judges the answer. It may read the task's `row`."""

    location: str
    row: dict[str, Any]


TaskCheck = Tests | ProgramTests | Stdio | Kernel | Query | Command | ProjectTests | HarborTask | Exact | UserCheck


@dataclass(frozen=True)
class Task:
    """A task is one coding problem, for evaluation or for training with rewards."""

    task_id: str
    prompt: str  # the problem as its file states it
    messages: list[dict[str, Any]]  # the problem as a chat model is asked it
    check: TaskCheck
    reference: str | None = None  # a solution that is known to be good
    files: dict[str, str] = field(default_factory=dict)  # written to the scratch folder, where they can be imported
    language: str = "python"
    stub: str = ""  # code that ends in a function's signature, so that the function's body alone is an answer
    stops: tuple[str, ...] = ()  # a model that continues `stub` has left the function when it writes one of these
    suffix: str | None = None  # if there is one, the answer fills the gap between `prompt` and this
    row: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # the row that it was read from


@dataclass(frozen=True)
class Verdict:
    """A verdict is the result of grading one answer.

    `failed` means a wrong result, and `error` a crash or a compiler's error. `grader_error` means that the task or the
    sandbox is at fault, and says nothing about the answer.
    """

    status: Status
    feedback: str = ""  # what went wrong, worded so that a model can learn from it
    speedup: float | None = None  # how many times as fast as PyTorch a correct kernel is, on a GPU
    kind: Kind | None = None
    similarity: float | None = None  # from 0 to 1, for an answer that is compared with the reference as text
    reward: float | None = None  # the score that an environment gave, which may be other than 0 or 1

    @property
    def passed(self) -> bool:
        return self.status == "passed"
