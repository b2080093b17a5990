"""A tiny project with a history, in the folder `repo`, and helpers for the tasks that are made from it."""

from repositories import commit, git

from snugfit.tasks.git_trees import FILE, Entry, scratch_trees

# This runner starts in milliseconds, where pytest takes half a second.
RUNNER = """\
import glob, sys
cases = ""
for file in sorted(glob.glob("tests/test_*.py")):
    exec(open(file).read(), tests := {})
    for name, test in tests.items():
        if name.startswith("test_"):
            try:
                test()
                cases += f'<testcase classname="{file}" name="{name}"/>'
            except Exception as error:
                cases += f'<testcase classname="{file}" name="{name}"><failure message="{error!r}"/></testcase>'
open(sys.argv[1], "w").write(f"<testsuite>{cases}</testsuite>")
"""
LIGHT = ("--test-command", "python -S check.py {report}")
SHOP = "def total(price, count):\n    return price * count\n\n\ndef is_free(price):\n    return price {} 0\n"
TESTS = "import shop\n\n\ndef test_total():\n    assert shop.total(3, 4) == 12\n"
FREE = "\n\ndef test_free():\n    assert shop.is_free(0)\n    assert not shop.is_free(1)\n"
HALF = "\n\ndef half(price):\n    return price // 2\n", "\n\ndef test_half():\n    assert shop.half(9) == 4\n"


def make_shop():
    """Commit a project, a fix, a new function, and two changes that make no test pass. Return the two tasks' ids."""
    settings = {"pyproject.toml": '[project]\nname = "shop"\nversion = "1"\n', "check.py": RUNNER}
    commit(settings | {"src/shop/__init__.py": SHOP.format("<"), "tests/test_shop.py": TESTS})
    commit({"src/shop/__init__.py": SHOP.format("=="), "tests/test_shop.py": TESTS + FREE})
    git("commit", "--amend", "-m", "Make a price of nothing free\n\nUse `price == 0`.\n\nSigned-off-by: Dev <d@e.f>")
    fix = git("rev-parse", "HEAD")
    shop, tests = SHOP.format("==") + HALF[0], TESTS + FREE + HALF[1]
    feature = commit({"src/shop/__init__.py": shop, "tests/test_shop.py": tests})
    commit({"src/shop/__init__.py": f"# Prices.\n{shop}", "tests/test_shop.py": f"# Tests.\n{tests}"})
    commit({"README.md": "A shop.\n"})
    return feature[:12], fix[:12]


def diff_of(task, files):
    """Return the diff of an agent that has written `files`. A function changes a file's text, and None deletes it."""
    with scratch_trees(task.check.project.store) as trees:
        start = task.check.project.tree
        entries = trees.files(start)
        for name, change in files.items():
            text = change(trees.content(entries[name].blob).decode()) if callable(change) else change
            entries.pop(name, None)
            if text is not None:
                entries[name] = Entry(FILE, trees.add(text.encode()))
        return trees.diff(start, trees.tree_of(entries))
