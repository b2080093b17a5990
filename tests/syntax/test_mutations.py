"""Bugs are planted in the functions of every language that has a grammar."""

import ast
import inspect
import textwrap

import pytest

from snugfit.syntax.grammars import GRAMMARS
from snugfit.syntax.mutations import functions_in
from snugfit.syntax.trees import parse

BODY = '{\n  note("é + 1", a); // a < 2\n  if (a < 1 && !done) { a += 1; }\n  return a;\n}\n'
PROGRAMS = {
    "python": 'def f(a):\n  note("é + 1", a)\n  if a < 1 and not done: a += 1  # a < 2\n  return a\n',
    "javascript": f"const f = (a) => {BODY}",
    "typescript": f"function f(a: 1 | 2): number {BODY}",
    "c": f"int *f(int a) {BODY}",
    "cpp": f"std::vector<int> Sums::f(int a) {BODY}",
    "java": f"class Sums {{ int f(int a) {BODY}}}",
    "rust": f"fn f(mut a: i32) -> i32 {BODY}#[cfg(test)]\nmod tests {{ fn g() {{ h(1 + 1); }} }}",
    "go": f"package sums\nfunc f(a int) int {BODY}",
    "bash": 'f() {\n  note "é + 1" # a < 2\n  if [ "$a" -lt 1 ] && (( a < 1 )); then echo $((a + 1)); fi\n}\n',
}


@pytest.mark.parametrize("language", GRAMMARS)
def test_code_is_changed_and_stays_valid_but_strings_and_comments_are_not(language):
    source = PROGRAMS[language]
    [function] = functions_in(source, language)
    changed = [mutation.applied_to(source) for mutation in function.mutations]
    assert function.name == "f" and len(set(changed)) == len(changed) and source not in changed
    expected = ["a <= 1", "a < 2 ", "a -= 1", 'note(a, "é + 1")'] if language != "bash" else ["-le 1", "a - 1"]
    assert all(any(part in text.replace("2)", "2 ") for text in changed) for part in expected)
    for text in changed:
        assert not parse(text, language).has_error
        assert "a < 2\n" in text and ('"é + 1"' in text or "note" not in text)


def test_pythons_own_parser_accepts_every_bug_in_a_real_module_and_sees_a_difference():
    source = inspect.getsource(textwrap)
    mutations = [mutation for function in functions_in(source, "python") for mutation in function.mutations]
    assert {mutation.kind for mutation in mutations} >= {"operator", "number", "negation", "statement", "arguments"}
    original = ast.dump(ast.parse(source))
    assert all(ast.dump(ast.parse(mutation.applied_to(source))) != original for mutation in mutations)
