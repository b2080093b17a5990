"""The tool `bash`: its state, its limits, its copy of a project, and what it leaves behind."""

import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from repositories import commit, everything_in, git
from shells import episode, is_running, long_sleep, wait_until

from snugfit.tasks.environments import bash, disk
from snugfit.tasks.environments.environment import EnvironmentEndedError
from snugfit.tasks.environments.workspace import workspace_of
from snugfit.tasks.isolation import SelfConfined
from snugfit.tasks.sandbox import MIB, Sandbox
from snugfit.tasks.task import Command, Project, ProjectTests, Task
from snugfit.tasks.trust import Trust

FILES = {"src/sums/__init__.py": "def add(a, b):\n    return a - b\n", "docs/a.md": "a\n", "docs/b.md": "b\n"}
FILES |= {".gitignore": "*.log\n", ".gitattributes": "* text eol=crlf\n*.py diff=python\n"}
FIX = {"src/sums/__init__.py": "def add(a, b):\n    return a + b  # the_fix\n", "tests/test_hidden.py": "the_test\n"}


def sandbox_for(way, monkeypatch):
    if way == "none":
        return Sandbox(Trust(sandbox="none"))
    if way == "landlock":
        if not pytest.importorskip("landlockpy").supported():
            pytest.skip("Landlock does not work here")
        return Sandbox(isolation=SelfConfined("landlock"))
    if way == "no overlays":
        monkeypatch.setattr(bash, "_has_overlays", lambda _: False)
    return Sandbox()


@pytest.fixture(params=["best", "no overlays", "landlock"])
def isolated(request, monkeypatch):
    return sandbox_for(request.param, monkeypatch)


@pytest.fixture(params=["best", "no overlays", "landlock", "none"])
def sandbox(request, monkeypatch):
    return sandbox_for(request.param, monkeypatch)


def task_at_head():
    project = Project(str(Path("repo/.git").resolve()), git("rev-parse", "HEAD^{tree}"), "", import_roots=("src",))
    return Task("sums", "", [], ProjectTests(project, ("test",)))


@pytest.fixture
def task():
    """A task whose store also holds the fix and a hidden test."""
    commit(FILES)
    task = task_at_head()
    commit(FIX)
    git("repack", "-adq")
    return task


def limit(monkeypatch, **limits):
    monkeypatch.setattr(bash, "SHELL_LIMITS", replace(bash.SHELL_LIMITS, **limits))


def test_the_folder_variables_files_and_jobs_last(sandbox):
    with episode(sandbox, files={"lib/a.txt": "one\n"}) as shell:
        assert shell.run("cd lib; A='x  y'; export B=2; f() { cat a.txt; }; echo two >>a.txt") == "[no output]"
        shell.run("(until [ -e go ]; do sleep 0.01; done; exit 7) &")
        assert shell.run('echo "$A"; printenv B; f; touch go; wait $!') == "x  y\n2\none\ntwo\n[exit status 7]"
        assert shell.run("pwd") in ("/scratch/project/lib", "~/project/lib")
        assert shell.judge("It is two.") == "It is two."


def test_the_shell_survives_what_would_end_or_hang_another(sandbox):
    commands = {
        "exit 3": "[exit status 3]",
        "exec echo gone": "gone",
        "cat; read line": "[exit status 1]",
        "set -e; false; echo unreached": "[exit status 1]",
        "set -e": "[no output]",
        "false; echo reached": "reached",
        "exec >/dev/null 2>&1 9>&-": "[no output]",
        "break": "[no output]",
        "kill -9 $$": "[exit status 137]",
        "printf 'a\\xff\\n' >/dev/stderr\0": "a\ufffd",
        "\nnope": "bash: line 2: nope: command not found\n[exit status 127]",
    }
    with episode(sandbox) as shell:
        shell.run("mkdir lib; cd lib; A=1; unset LANG")
        for command, expected in commands.items():
            assert shell.run(command) == expected
            assert shell.run("echo $A ${PWD##*/} $LANG") == "1 lib"
        assert "unexpected EOF" in shell.run("echo 'unclosed")
        assert shell.step("bash", {"cmd": "ls"}).startswith("Error: ")
        assert shell.run("echo $A") == "1"


def test_a_hung_command_is_killed_and_earlier_jobs_are_not(sandbox):
    job, hung, escaped = long_sleep(), long_sleep(), long_sleep()
    with episode(sandbox, timeout=0.5) as shell:
        shell.run(f"A=1; {job} &")
        assert shell.run(f"echo so far; (setsid {escaped} &); {hung}") == "so far\n[killed after 0.5 s]"
        assert (is_running(job), is_running(hung), is_running(escaped)) == (True, False, False)
        assert shell.run("echo $A") == "1"
    assert not is_running(job)


def test_long_output_keeps_its_start_and_its_end(monkeypatch):
    limit(monkeypatch, output=40 * MIB)
    with episode(Sandbox()) as shell:
        shown = shell.run("seq 4000000")
        assert shown.startswith("1\n2\n") and shown.endswith("\n3999999\n4000000")
        assert "\n[...]\n" in shown and len(shown) < 8100
        assert shell.run("yes").endswith("y\n[killed for printing over 40 MiB]")


def test_memory_and_processes_are_bounded_between_commands_too(isolated, monkeypatch):
    limit(monkeypatch, memory=100 * MIB, processes=8)
    job = long_sleep()
    with episode(isolated) as shell:
        assert "over 100 MiB of memory" in shell.run("python -c \"import time; a = b'a' * 2**27; time.sleep(300)\"")
        shell.run(f"{job} & (sleep 0.5; for i in $(seq 9); do sleep 300 & done; wait) &")
        wait_until(lambda: is_running(job))
        wait_until(lambda: not is_running(job))
        assert shell.run("echo on") == "on\n[all jobs were killed for starting over 8 processes]"


def test_filling_the_disk_fails_that_episode_alone(sandbox, task, monkeypatch):
    monkeypatch.setattr(disk, "DISK_BYTES", 8 * MIB)
    with episode(sandbox, task) as other, episode(sandbox, task) as shell:
        assert shell.run("head -c 4M /dev/zero >small.log") == "[no output]"
        with pytest.raises(EnvironmentEndedError, match="holds 8 MiB") as ended:
            shell.run("head -c 12M /dev/zero >big.log")
            shell.judge("")
        assert ended.value.verdict.status == "error"
        assert other.run("echo b >docs/a.md") == "[no output]"
        assert "+b" in other.judge("")


def test_a_disk_that_others_have_filled_is_not_the_models_fault(monkeypatch):
    with episode(sandbox_for("none", monkeypatch)) as shell:
        monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=shutil.disk_usage("."): usage._replace(free=0))  # noqa: B008
        with pytest.raises(EnvironmentEndedError, match="set TMPDIR") as ended:
            shell.run("true")
        assert ended.value.verdict.status == "grader_error"


def test_a_dead_shell_is_the_models_fault_only_if_it_killed_it(sandbox):
    with episode(sandbox) as shell, pytest.raises(EnvironmentEndedError) as ended:
        shell.run("kill -9 $PPID $$")
    assert ended.value.verdict.status == "error"
    job, before = long_sleep(), psutil.Process().children()
    with episode(sandbox) as shell, pytest.raises(EnvironmentEndedError) as ended:
        shell.run(f"{job} &")
        wait_until(lambda: is_running(job))
        (top,) = set(psutil.Process().children()) - set(before)
        top.kill()
        # A process is shown as a zombie before its other threads have ended, and cannot be waited for until then.
        wait_until(lambda: top.status() == psutil.STATUS_ZOMBIE and top.num_threads() <= 1)
        shell.run("true")
    assert ended.value.verdict.status == "grader_error"
    wait_until(lambda: not is_running(job))


def test_signalling_its_whole_group_does_not_take_an_episode_out_of_the_score(sandbox):
    with episode(sandbox) as shell:
        for name in ("INT", "TERM"):
            shell.run(f"kill -{name} 0")
            assert shell.run("echo on") == "on"


def test_a_missing_tree_is_not_the_models_fault(task):
    broken = replace(task, check=replace(task.check, project=replace(task.check.project, tree="1" * 40)))
    with pytest.raises(EnvironmentEndedError, match="git cannot copy") as ended, episode(Sandbox(), broken):
        pass
    assert ended.value.verdict.status == "grader_error"


def test_any_thread_may_start_a_shell_or_interrupt_it():
    hung, shell = long_sleep(), bash.bash_environment(bash.Scene({}, None, {}, Sandbox()))
    with ThreadPoolExecutor() as pool:
        pool.submit(shell.start).result()
    with ThreadPoolExecutor() as pool:
        step = pool.submit(shell.step, "bash", {"command": hung})
        wait_until(lambda: is_running(hung) or step.done())
        shell.close()
        shell.close()
        assert "stopped" in str(step.exception()) and not is_running(hung)


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_nothing_is_left_when_snugfit_is_killed(choice, tmp_path):
    job, temporary = long_sleep(), tmp_path / "temporary"
    temporary.mkdir()
    command = f"mkdir -p a/b; chmod 0 a; setsid {job}; true"
    code = (
        f"from shells import *; from snugfit.tasks.sandbox import *\nwith episode(Sandbox(Trust({choice!r}))) as one:"
    )
    variables = os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", f"{code} one.run({command!r})"], env=variables) as process:
        wait_until(lambda: is_running(job) or process.poll() is not None)
        assert any(temporary.iterdir())
        process.kill()
    wait_until(lambda: not is_running(job) and not any(temporary.iterdir()))


def test_a_commands_repository_is_copied(task):
    before = everything_in("repo")
    with episode(Sandbox(), Task("a", "", [], Command("true", "a.py", "repo")), {"docs/a.md": "own\n"}) as shell:
        assert shell.run("cat docs/*; rm -r src") == "own\nb"
    assert everything_in("repo") == before


def test_git_works_and_holds_neither_the_fix_nor_the_hidden_tests(isolated, task):
    # The copy that the agent gets has just held the fix.
    with episode(isolated, task_at_head()) as shell:
        assert "the_fix" in shell.run("git cat-file --batch-all-objects --batch | grep -a the_")
    with episode(isolated, task) as shell:
        assert shell.run("git status --short; git log --all --format=%s; git fsck --lost-found") == "Start"
        assert shell.run("git cat-file --batch-all-objects --batch | grep -a the_") == "[exit status 1]"
        assert shell.run(f"grep -rsl -e the_fix -e {Path.cwd()} ~ --exclude=.shell_state") == "[exit status 1]"
        assert shell.run(f"cat {Path.cwd()}/repo/{{.git/HEAD,docs/a.md}} 2>/dev/null") == "[exit status 1]"
        assert shell.run("find src docs -newer .gitignore") == "[no output]"  # Times do not point to the bug.
        shell.run("sed -i 's/a - b/a * b/' src/sums/__init__.py; cd docs")
        assert shell.run("python -c 'import sums; print(sums.add(3, 4))'") == "12"
        assert "\n+    return a * b" in shell.run("git diff")


def test_an_installed_copy_of_the_project_cannot_be_read(isolated, task):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    (packages,) = Path("env").absolute().glob("lib/python*/site-packages")
    (packages / "sums").mkdir()
    (packages / "sums/__init__.py").write_text(FIX["src/sums/__init__.py"])
    (packages / "other.py").write_text("print('another package')")
    project = replace(task.check.project, python=str(Path("env/bin/python").absolute()))
    with episode(isolated, replace(task, check=replace(task.check, project=project))) as shell:
        assert shell.run("python -c 'import other, sums; print(sums.add(3, 1))'") == "another package\n2"
        assert "the_fix" not in shell.run(f"cat {Path('env').absolute()}/lib*/python*/site-packages/sums/__init__.py")
        assert shell.run("rm -r src; python -c 'import sums; sums.add'").endswith("[exit status 1]")


def test_the_projects_python_imports_the_copy_and_not_its_editable_install(sandbox, task):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "repo/.venv"], check=True)
    packages = next(Path("repo/.venv").glob("lib/*/site-packages"))
    (packages / "sums.pth").write_text(f"{Path('repo/src').resolve()}\n")
    (packages / "only_here.py").touch()
    project = replace(task.check.project, python=str(Path("repo/.venv/bin/python").absolute()))
    with episode(sandbox, replace(task, check=replace(task.check, project=project))) as shell:
        assert shell.run("cd /; python -c 'import only_here, sums; print(sums.add(3, 4))'") == "-1"


EDITS = [
    "echo more >>docs/a.md",
    "mv docs/b.md docs/a.md",
    "rm -r docs; mkdir docs; echo c >docs/c.md",
    "rm -r src; echo file >src",
    "rm docs/a.md; mkdir docs/a.md; echo a >docs/a.md/inner",
    "chmod +x docs/b.md",
    "printf 'a\\r\\nb' >'-odd näme'",
    "printf '\\0\\1' >binary",
    "printf '\\xe9\\n' >latin.py",
    "ln -s docs link",
    "echo z >docs/b.md; touch -r .gitignore docs/b.md",
]


def listing(folder):
    paths = [path for path in Path(folder).rglob("*") if path.is_symlink() or path.is_file()]
    return {
        path.relative_to(folder): path.readlink()
        if path.is_symlink()
        else (path.read_bytes(), os.access(path, os.X_OK))
        for path in paths
    }


def test_the_diff_gives_the_same_files_as_the_commands_and_no_episode_sees_anothers(sandbox, task):
    with workspace_of(task.check.project) as workspace:
        first = listing(workspace.files)
        shutil.copytree(workspace.files, "first")
    draw, seen = random.Random(0), set()
    for number, some in enumerate([EDITS[:2], EDITS[2:4], EDITS[4:], *(draw.sample(EDITS, 4) for _ in range(2))]):
        script = "exec 2>/dev/null\n" + "\n".join(some)
        expected, patched = (shutil.copytree("first", f"{name}{number}") for name in ("expected", "patched"))
        subprocess.run(["bash", "-c", script], cwd=expected, check=False)
        with episode(sandbox, task) as shell:
            seen.add(shell.run("find . -name .git -prune -o -printf '%p %m %T@\\n'; grep -r . docs; git log; ls -A ~"))
            shell.run(f"{script}\ntouch ~/note; git commit -qam mine")
            diff = shell.judge("")
        git("init", "-q", "--bare", "../plain")
        Path("plain/info/attributes").write_text("* -text\n")
        apply = ["git", "--git-dir=../plain", "--work-tree=.", "apply"]
        subprocess.run(apply, input=diff.encode(), cwd=patched, check=True)
        assert listing(patched) == listing(expected)
    assert len(seen) == 1
    with workspace_of(task.check.project) as workspace:
        assert listing(workspace.home) == {"project" / name: content for name, content in first.items()}


def test_nothing_that_the_agent_leaves_is_run_or_followed(sandbox, task):
    Path("private").mkdir()
    Path("private/key").write_text("the_key\n")
    private = Path("private").resolve()
    with episode(sandbox, task) as shell:
        shell.run(
            f"""for key in core.fsmonitor filter.own.clean diff.external; do
                git config $key 'touch {private}/ran'; git config --global $key 'touch {private}/ran'
            done
            echo '* filter=own' >docs/.gitattributes; echo new >docs/a.md; rm -r .git/objects
            ln -s {private} folder; ln -s {private}/key key; mkfifo pipe; truncate -s 100M huge; echo a >ignored.log
            git init -q inner; git() {{ echo forged; }}; export PATH= GIT_DIR=/; set -x; cd /
            while :; do echo noise; /bin/sleep 0.01; done &"""
        )
        diff = shell.judge("")
    assert [line.split(" b/")[1] for line in diff.splitlines() if line.startswith("diff ")] == [
        *("docs/.gitattributes", "docs/a.md", "folder", "key")
    ]
    assert diff.startswith("diff ") and not any(word in diff for word in ("the_key", "noise", "forged"))
    assert [path.name for path in private.iterdir()] == ["key"]


def test_episodes_at_once_do_not_see_each_other(isolated, task):
    def play(number):
        with episode(isolated, task) as shell:
            shell.run(f"echo {number} >>docs/a.md")
            return shell.judge("").rpartition("@@\n")[2]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(play, range(12))) == [f" a\n+{number}\n" for number in range(12)]
