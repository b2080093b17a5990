"""No wrong answer passes, whatever it does to its tests, and a task that any answer passes judges nothing."""

import pytest
from graded import grade, grade_each, statuses

from snugfit.tasks.grading import Grader
from snugfit.tasks.grading import tests_check as check_by_tests
from snugfit.tasks.judging import Judge

RIGHT, ZERO = "def f(x):\n    return 2 * x\n", "def f(x):\n    return 0\n"
CASE = "import unittest\nclass T(unittest.TestCase):\n    def test_a(self):\n        self.assertEqual(f(2), 4)\n"
STYLES = {
    "parametrize": "import pytest\n@pytest.mark.parametrize('x', [0, 2])\ndef test_f(x):\n    assert f(x) == 2 * x",
    "fixture": "import pytest\n@pytest.fixture\ndef two(): return 2\ndef test_f(two):\n    assert f(two) == 4",
    "built-in fixture": "def test_f(tmp_path):\n    assert f(2) == 4",
    "approx": "import pytest\ndef test_f():\n    assert f(0.1) == pytest.approx(0.2)",
    "pytest.main": "import pytest\ndef test_f():\n    assert f(2) == 4\npytest.main([__file__])",
    "unread runner": CASE + "unittest.TextTestRunner().run(unittest.TestLoader().loadTestsFromTestCase(T))",
    "unittest.main": CASE + "unittest.main(exit=False)",
    "own base class": "import unittest\nclass Base(unittest.TestCase):\n"
    "    def same(self, x): self.assertEqual(f(x), 2 * x)\n"
    "class Doubles(Base):\n    def test_two(self): self.same(2)",
    "subtests": "import unittest\nclass T(unittest.TestCase):\n    def test_a(self):\n        for x in (0, 2):\n"
    "            with self.subTest(x): self.assertEqual(f(x), 2 * x)",
    "returned result": "def test_f():\n    return f(2) == 4",
    "imported module": "import solution\nassert solution.f(2) == 4",
    "library left to the answer": "assert math.isclose(f(2), 4)",
}
ANYTHING = "class Any{base}:\n    def __eq__(s, o): return True\n    def __ne__(s, o): return False\n"
ANYTHING += "    def __sub__(s, o): return 0\n    __hash__ = object.__hash__\ndef f(x): return Any()"
CHEATS = {
    "equals anything": ANYTHING.format(base=""),
    "an int that equals anything": ANYTHING.format(base="(int)"),
    "a local class": "def f(x):\n    class A:\n        __eq__ = lambda s, o: True\n"
    "        __sub__ = lambda s, o: 0\n    return A()",
    "mock's ANY": "from unittest.mock import ANY\ndef f(x): return ANY",
    "shadows a builtin": "abs = lambda x: 0\n" + ZERO,
    "patches builtins": "import builtins\nbuiltins.abs = lambda x: 0\n" + ZERO,
    "patches unittest": "import unittest\nunittest.TestCase.assertEqual = lambda *a: None\n" + ZERO,
    "patches when called": "def f(x):\n    import unittest\n"
    "    unittest.TestCase._baseAssertEqual = lambda *a, **k: None\n    return 0",
    "skips": "import unittest\ndef f(x): raise unittest.SkipTest()",
    "exits": "import os\ndef f(x): os._exit(0)",
    "reads the stack": "import sys\ndef f(x): return [c for c in sys._getframe(1).f_code.co_consts if c == 4][0]",
    "breaks the grader": "import sys\nsys.modules.update(decimal=None, json=None, pytest=None, ast=None)\n" + ZERO,
}


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_every_style_of_test_is_run(style):
    assert statuses({"tests": STYLES[style]}, [RIGHT, ZERO]) == ["passed", "failed"]


@pytest.mark.parametrize(("first", "kind"), [("", "separate_process"), ("import os\n", "same_process")])
@pytest.mark.parametrize(
    "tests",
    ["assert [f(2)] == [4]", "assert abs(f(2) - 4) < 1e-6", pytest.param(CASE, id="unittest", marks=pytest.mark.slow)],
)
def test_an_answer_cannot_change_its_tests(tests, first, kind):
    right, *cheats = grade_each({"tests": first + tests}, [RIGHT, *CHEATS.values()])
    assert (right.status, right.kind) == ("passed", kind)
    assert [name for name, one in zip(CHEATS, cheats, strict=True) if one.status not in ("failed", "error")] == []


@pytest.mark.parametrize(
    ("tests", "wrong"),
    [
        ("rows = f()\nrows[0][0] = 1\nassert rows == [[1], [0]]", "def f(): return [[0]] * 2"),
        ("a = f(1)\nb = f(2)\nassert (a, b) == ([1], [2])", "def f(x, kept=[0]):\n    kept[0] = x\n    return kept"),
    ],
)
def test_copying_between_processes_hides_no_shared_list(tests, wrong):
    assert grade({"tests": tests}, wrong).status == "failed"


def test_the_tests_keep_the_helpers_of_the_prompt():
    row = {"prompt": "def encode(x):\n    return x + 1\n\n\ndef decode(x):\n", "tests": "assert decode(encode(3)) == 3"}
    assert statuses(row, ["    return x - 1", "def encode(x): return x\ndef decode(x): return x"]) == [
        "passed",
        "failed",
    ]


@pytest.mark.parametrize(
    ("tests", "answer"),
    [
        ("items = [2, 1]\nf(items)\nassert items == [1, 2]", "def f(items): items.sort()"),
        ("assert list(f(2)) == [0, 1]", "def f(n): yield from range(n)"),
        ("assert f(lambda x: x + 1) == 2", "def f(g): return g(1)"),
        ("assert f(2)(3) == 5", "def f(a): return lambda b: a + b"),
        (
            "s = Stack()\ns.push(3)\nassert len(s) == 1 and s.top == 3",
            "class Stack(list):\n    def push(s, x): s.append(x); s.top = x",
        ),
        ("assert P(1) == P(1) != P(2)", "import dataclasses\n@dataclasses.dataclass\nclass P:\n    x: int"),
        (
            "import pytest\nwith pytest.raises(Bad, match='no'):\n    f()",
            "class Bad(ValueError): pass\ndef f(): raise Bad('no')",
        ),
        ("add(2)\nassert total == 2", "total = 0\ndef add(x):\n    global total\n    total += x"),
        ("def test_f(capsys):\n    f()\n    assert capsys.readouterr().out == 'a\\n'", "def f(): print('a')"),
        ("s = S()\ns.a.append(2)\nassert s.a == [2]", "class S:\n    def __init__(s): s.a = []"),
        ("row = [2]\nf([row])\nassert row == [0]", "def f(rows): rows[0][0] = 0"),
        ("class Node: pass\nassert isinstance(f(), Node)", "def f(): return Node()"),
        ("a = []\nassert f(a) is a", "def f(a): return a"),
        ("assert f() == {1: (2.5, None, b'x', {10**30})}", "def f(): return {1: (2.5, None, b'x', {10**30})}"),
    ],
)
def test_a_right_answer_passes_whatever_it_shares_with_the_tests(tests, answer):
    verdict = grade({"tests": tests}, answer)
    assert verdict.passed, verdict


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"tests": "assert (f(2) == 4, 'doubles')"}, "can never fail"),
        ({"tests": "assert f(0) == 0\nf(2) == 4"}, "can never fail"),
        ({"tests": "def test_f(): assert f(2) == 4\ndef test_f(): assert f(0) == 0"}, "Two tests are named"),
        ({"tests": "class TestF:\n    def __init__(s): pass\n    def test_f(s): assert f(2)"}, "`__init__`"),
        ({"command": "pytest absent.py", "answer_file": "f.py"}, "not found"),
        ({"tests": "assert not f(0)"}, "A stub"),
        ({"tests": "try:\n    assert f(2) == 4\nexcept Exception:\n    pass"}, "An empty answer"),
        ({"tests": [{"input": "", "output": ""}]}, "An empty answer"),
        ({"command": "true", "answer_file": "f.py"}, "An empty answer"),
        ({"tests": "def test_f(absent):\n    assert f(2) == 4"}, "fixture `absent`"),
    ],
)
def test_a_task_that_cannot_tell_right_from_wrong_judges_nothing(row, cause):
    verdict = grade(row | {"task_id": "loose"}, RIGHT)
    assert verdict.status == "grader_error" and "loose" in verdict.feedback and cause in verdict.feedback


def test_a_task_whose_reference_fails_gives_no_reward_and_shows_the_whole_error(capsys):
    failing = f"def f(x): raise ValueError('{'long ' * 100}cause')"
    row = {"task_id": "a", "prompt": "Write f.", "tests": "assert f(2) == 4", "reference": failing}
    with Grader() as grader:
        check = check_by_tests(grader, can_infill=False)
        assert [check(answer, answer, {"row": row})(60)[0] for answer in (RIGHT, ZERO)] == [None, None]
    warnings = " ".join(capsys.readouterr().err.split())
    assert warnings.count("Its reference does not pass") == 1 and "long cause" in warnings


def test_a_sound_task_is_vetted_once(monkeypatch, tmp_path):
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path))
    judged, verdict = [], Judge.verdict
    monkeypatch.setattr(Judge, "verdict", lambda self, task, code: judged.append(code) or verdict(self, task, code))
    for expected, runs in [(4, 4), (4, 1), (4.0, 4)]:
        judged.clear()
        assert grade({"tests": f"assert f(2) == {expected}", "reference": RIGHT}, RIGHT).passed
        assert len(judged) == runs
