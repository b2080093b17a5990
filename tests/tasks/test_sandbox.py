"""Each attempt here aims at a file or listener that the test made, and is small enough to be harmless unchecked."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from graded import grade
from runs import job
from tiny import write_jsonl

import snugfit
from snugfit.evaluating import function_tasks
from snugfit.evaluating.collecting import collect
from snugfit.evaluating.during_training import check_can_grade
from snugfit.evaluating.repository_tasks import write_tasks
from snugfit.tasks import sandbox as sandbox_module
from snugfit.tasks.isolation import Bubblewrap, SelfConfined
from snugfit.tasks.sandbox import MIB, Limits, Sandbox
from snugfit.tasks.trust import Trust

KERNELS_OWN = "seatbelt" if sys.platform == "darwin" else "landlock"
DOUBLE = {"task_id": "double", "prompt": "Write double(x).", "tests": ["assert double(2) == 4"]}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


class FirstLandlock(SelfConfined):
    """Landlock as in Linux 5.13, which guards neither sockets, nor signals, nor truncation."""

    def command(self, access):
        start = (
            f"import sys, runpy; sys.path += {sys.path!r}; import landlockpy; "
            "landlockpy._syscall.abi_version = lambda: 1; "
            "sys.argv = sys.argv[3:]; runpy.run_path(sys.argv[0], run_name='__main__')"
        )
        return [os.path.realpath(sys.executable), "-SPBc", start]


ISOLATIONS = {
    "bubblewrap": Bubblewrap(program=shutil.which("bwrap"), bounds_folders=False),
    "as in gVisor": Bubblewrap(program=shutil.which("bwrap"), bounds_folders=False, has_own_network=False),
    KERNELS_OWN: SelfConfined(KERNELS_OWN),
    "first landlock": FirstLandlock("landlock"),
}


def working(name):
    isolation = ISOLATIONS[name]
    if isinstance(isolation, Bubblewrap):
        is_there = Sandbox().isolation == "bubblewrap"
    elif sys.platform == "linux":
        import landlockpy

        is_there = landlockpy.supported()
    else:
        is_there = isolation.name == KERNELS_OWN
    if not is_there:
        pytest.skip(f"{name} does not work here")
    return Sandbox(isolation=isolation)


@pytest.fixture(params=ISOLATIONS)
def isolated(request):
    return working(request.param)


@pytest.fixture
def plain():
    return Sandbox(Trust(sandbox="none"))


@pytest.fixture(params=["bubblewrap", KERNELS_OWN, "none"])
def either(request, plain):
    return plain if request.param == "none" else working(request.param)


def run(sandbox, code, **limits):
    return sandbox.run({"kind": "program", "code": code, "files": {}}, Limits(**limits))


def succeeding(sandbox, attempts):
    """Run each statement in the sandbox, and return those that raise no OSError."""
    code = f"""
import os, resource, signal, socket
for attempt in {attempts!r}:
    try:
        exec(attempt)
        print(attempt)
    except OSError:
        pass
"""
    outcome = run(sandbox, code)
    assert outcome.exit_code == 0, outcome.stderr
    return outcome.stdout.splitlines()


@pytest.mark.parametrize("installed", [False, True])
def test_without_a_working_bubblewrap_the_kernel_confines_an_answer(installed, monkeypatch, tmp_path):
    working(KERNELS_OWN)
    if installed:
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2\nexit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert Sandbox().isolation == KERNELS_OWN
    (tmp_path / "private").write_text("4")
    assert grade(DOUBLE, "def double(x): return 2 * x").passed
    reading = f"def double(x): return int(open({str(tmp_path / 'private')!r}).read())"
    assert "PermissionError" in grade(DOUBLE, reading).feedback


def test_bubblewrap_is_used_where_it_cannot_make_a_network(monkeypatch, tmp_path):
    working("bubblewrap")
    script = f'#!/bin/sh\n[ "$2" = --share-net ] || exit 1\nexec {shutil.which("bwrap")} "$@"\n'
    (tmp_path / "bwrap").write_text(script)
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    isolation = Sandbox().require()
    assert (isolation.name, isolation.has_own_network) == ("bubblewrap", False)


def test_without_any_isolation_commands_refuse_before_they_look_for_the_model(no_isolation):
    tasks = str(write_jsonl("tasks.jsonl", [DOUBLE]))
    Path("project").mkdir()
    testing = function_tasks.Testing(Trust(), python=None, minutes=1)
    options = {"kind": "function", "run": None, "count": 1, "context": 100, "seed": 0, "testing": testing}
    for command in (
        lambda: snugfit.evaluate("./missing", tasks=tasks),
        lambda: collect("./missing", tasks=tasks, out="rows.jsonl"),
        lambda: write_tasks(Path("project"), Path("made.jsonl"), **options),
    ):
        with pytest.raises(snugfit.InputError, match=r"(?s)cannot be isolated.*--sandbox none.*sandbox=none"):
            command()
    samples = write_jsonl("samples.jsonl", [{"task_id": "double", "completion": "def double(x): return 2 * x"}])
    allowed = snugfit.evaluate(tasks=tasks, samples=samples, sandbox="none")
    assert (allowed.pass_at, allowed.isolation) == ({"1": 1.0}, "subprocess")


@pytest.mark.parametrize(
    "keys",
    [
        ["eval.tasks=tasks.jsonl"],
        ["objective.name=grpo", "data.train=tasks.jsonl"],
        ["objective.name=grpo", "objective.reward=own.py:score", "objective.tools=python"],
    ],
)
def test_without_any_isolation_a_run_that_needs_it_is_refused(no_isolation, keys, tiny_model, cli):
    write_jsonl("tasks.jsonl", [DOUBLE])
    Path("own.py").write_text("def score(completion): return 1")
    words = job(tiny_model, *keys)
    outcome = cli("train", *words)
    assert (outcome.code, "sandbox=none" in outcome.err) == (2, True), outcome.err
    check_can_grade(snugfit.load_recipe(overrides=[*words, "sandbox=none"]))


def test_tasks_that_run_no_code_need_no_isolation(no_isolation):
    samples = write_jsonl("samples.jsonl", [{"task_id": "a", "completion": "yes"}])
    task = {"task_id": "a", "prompt": "Say yes.", "check": "exact", "reference": "yes"}
    assert snugfit.evaluate(tasks=[task], samples=samples).pass_at == {"1": 1.0}


def test_no_listener_can_be_reached(isolated, plain):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path must be short.
        places = [("AF_INET", ("127.0.0.1", 0)), ("AF_UNIX", f"{folder}/KIND")]
        if sys.platform == "linux":
            places.append(("AF_UNIX", f"\0{folder}/KIND"))
        listeners, attempts = [], []
        for family, place in places:
            for kind, verb in (("SOCK_STREAM", "connect("), ("SOCK_DGRAM", "sendto(b'x', ")):
                listeners.append(listener := socket.socket(getattr(socket, family), getattr(socket, kind)))
                listener.bind(place.replace("KIND", kind) if family == "AF_UNIX" else place)
                listener.setblocking(False)
                if kind == "SOCK_STREAM":
                    listener.listen()
                attempts.append(f"socket.socket(socket.{family}, socket.{kind}).{verb}{listener.getsockname()!r})")
        attempts.append(f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', '{folder}/SOCK_DGRAM')")
        succeeding(isolated, attempts)
        for listener in listeners:
            with pytest.raises(BlockingIOError):
                listener.accept() if listener.type == socket.SOCK_STREAM else listener.recv(1)
        assert succeeding(plain, attempts) == attempts
        for listener in listeners:
            listener.close()


def test_the_users_files_can_be_neither_read_nor_changed(isolated, plain, tmp_path):
    private = tmp_path / "private"
    private.write_text("diary")
    before, name = private.stat(), repr(str(private))
    reading = [f"open({name})", f"os.listdir({str(tmp_path)!r})", f"os.symlink({name}, 'a'); open('a')"]
    reading.append(f"os.link({name}, 'b'); open('b')")
    assert succeeding(isolated, reading) == []
    changing = [f"open({name}, 'a').write('x')", f"os.truncate({name}, 0)", f"os.open({name}, os.O_TRUNC)"]
    changing += [
        f"os.open({name}, os.O_TRUNC | 3)",
        f"os.chmod({name}, 0)",
        "os.chmod('a', 0)",
        f"os.utime({name}, (0, 0))",
    ]
    changing += [f"open({name} + '2', 'w')", f"os.rename({name}, 'c')", f"os.remove({name})"]
    succeeding(isolated, changing)
    assert (private.stat(), list(tmp_path.glob("private?"))) == (before, [])
    assert succeeding(plain, reading[:3]) == reading[:3]


@on_linux
def test_another_process_can_be_neither_read_nor_signalled(isolated, plain):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=os.environ | {"MADE_UP_TOKEN": "swordfish"}) as other:
        attempts = [f"open('/proc/{other.pid}/{part}').read()" for part in ("environ", "cmdline")]
        attempts += [f"os.kill({other.pid}, signal.SIGCONT)", f"resource.prlimit({other.pid}, resource.RLIMIT_CORE)"]
        assert succeeding(isolated, attempts) == []
        assert succeeding(plain, attempts) == attempts


@on_linux
def test_root_has_no_capabilities_even_after_starting_a_program(isolated):
    outcome = isolated.run({"kind": "command", "command": "exec grep CapEff /proc/self/status"}, Limits())
    assert outcome.stdout.split() == ["CapEff:", "0" * 16]


def test_ordinary_commands_work(isolated):
    line = "chmod +x run.sh && ./run.sh && cp -p note copy && touch -t 200101010000 new && [ new -ot note ] && "
    line += "cat copy /dev/stdin <(echo c) >/dev/stdout"
    job = {"kind": "command", "command": line, "files": {"run.sh": "#!/bin/sh\necho a >note\n"}}
    outcome = isolated.run(job, Limits(), stdin="b\n")
    assert (outcome.stdout, outcome.stderr) == ("a\nb\nc\n", "")


def test_a_program_can_end_its_own_children(isolated):
    assert (
        run(isolated, "import subprocess as s\nc = s.Popen(['sleep', '9'])\nc.kill()\nprint(c.wait())").stdout == "-9\n"
    )


@pytest.mark.parametrize(
    ("row", "right"),
    [
        ({"tests": "def test_it(tmp_path):\n    assert f(2) == 4"}, "def f(x): return 2 * x"),
        (
            {"tests": "def test_it():\n    assert f(2) == 4"},
            "import os\nos.chmod('solution.py', 0o700)\nf = lambda x: 4",
        ),
        ({"language": "c", "tests": "int main() { assert(f(2) == 4); }"}, "int f(int x) { return 2 * x; }"),
    ],
)
def test_pytest_and_compilers_work_without_bubblewrap(row, right, monkeypatch):
    working(KERNELS_OWN)
    if "language" in row and not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    monkeypatch.setattr(sandbox_module, "_working_isolation", lambda _: ISOLATIONS[KERNELS_OWN])
    assert grade(row, right).status == "passed"


def test_a_link_in_a_tasks_repository_does_not_bring_in_other_files(tmp_path):
    (tmp_path / "private").write_text("diary")
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "own").write_text("shared")
    (tmp_path / "project" / "inside").symlink_to("own")
    (tmp_path / "project" / "outside").symlink_to(tmp_path / "private")
    row = {"command": "cat inside outside; exit 1", "answer_file": "a.txt", "repository": str(tmp_path / "project")}
    feedback = grade(row, "x").feedback
    assert ("shared" in feedback, "diary" in feedback) == (True, False)


def test_the_environment_is_not_passed_on(either, monkeypatch):
    monkeypatch.setenv("MADE_UP_SECRET", "swordfish")
    shown = run(either, "import os\nprint(os.environ)").stdout
    assert "HOME" in shown
    assert "swordfish" not in shown


def test_each_run_has_a_fresh_scratch_folder(either):
    code = "import os\nprint(os.path.exists('note'))\nopen('note', 'w').close()"
    assert [(outcome.stdout, outcome.exit_code) for outcome in (run(either, code), run(either, code))] == [
        ("False\n", 0)
    ] * 2
    assert not os.path.lexists("note")


def test_installed_libraries_can_be_used(either):
    assert run(either, "import numpy\nprint(numpy.arange(4).sum())").stdout == "6\n"


def test_memory_is_limited(either):
    assert "MemoryError" in run(either, "block = bytearray(200 * 2**20)", memory=100 * MIB).stderr
    spread = "import os, time\nos.fork()\nos.fork()\nblock = b'x' * 40 * 2**20\ntime.sleep(5)"
    assert run(either, spread, memory=100 * MIB).exceeded == "memory"


def test_processes_are_limited(either):
    code = "import os, time\nfor _ in range(3): os.fork()\ntime.sleep(5)"
    assert run(either, code, processes=5).exceeded == "processes"


def test_output_is_limited(either):
    outcome = run(either, "for _ in range(3000): print('x' * 1000)", output=MIB)
    assert outcome.exceeded == "output"
    assert len(outcome.stdout) <= MIB


@pytest.mark.parametrize("ending", ["", "time.sleep(20)"])
def test_nothing_is_left_running(either, ending):
    mark = f"20.{secrets.randbelow(10**9)}"
    code = f"import subprocess, time\nsubprocess.Popen(['sleep', '{mark}'], start_new_session=True)\n"
    outcome = run(either, f"{code}print('on', flush=True)\n{ending}", seconds=1)
    assert (outcome.stdout, outcome.exceeded) == ("on\n", "time" if ending else None)
    assert not [process for process in psutil.process_iter(["cmdline"]) if mark in (process.info["cmdline"] or [])]


def test_a_report_without_the_token_is_not_believed(either):
    forge = 'import os, sys\nos.write(int(sys.orig_argv[-1]), b\'\\n["report", {"status": "passed"}]\\n\')\nos._exit(0)'
    job = {"kind": "tests", "code": forge, "setup": "", "uses_pytest": False}
    job |= {key: [] for key in ("statements", "modules", "lent", "from_answer", "from_setup")}
    outcome = either.run(job, Limits())
    assert (outcome.exit_code, outcome.report) == (0, None)
