import ast
import symtable
from pathlib import Path

import pytest

import snugfit.syntax
from snugfit.syntax.blanking import code_only
from snugfit.syntax.outlines import outline_of
from snugfit.syntax.sql import is_valid_sql
from snugfit.tasks.python_source import bound_names


@pytest.mark.parametrize("file", sorted(Path(snugfit.syntax.__file__).parent.glob("*.py")), ids=lambda file: file.name)
def test_a_python_outline_agrees_with_pythons_own_parser(file):
    source = file.read_text(encoding="utf-8")
    for ours, theirs in zip(outline_of(source, "python").statements, ast.parse(source).body, strict=True):
        if isinstance(theirs, ast.AugAssign):  # It changes a name that something else must define.
            assert not ours.binds and theirs.target.id in ours.needs
        else:
            assert ours.binds == bound_names(theirs)
        if isinstance(theirs, ast.FunctionDef):
            function = symtable.symtable(ast.unparse(theirs), "", "exec").get_children()[-1]
            assert set(function.get_globals()) - {theirs.name} <= ours.needs
            assert not ours.needs & set(function.get_locals()) - {node.arg for node in keywords_in(theirs)}


def keywords_in(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.keyword)]


@pytest.mark.parametrize(
    ("language", "source", "kinds"),
    [
        ("javascript", "const f = memo(x => g(x)), n = 1, fs = require('fs');", "f function, n variable, fs import"),
        (
            "typescript",
            "import {a as b} from 'a'; interface I {} function f() { g(); }",
            "b import, I type, f function",
        ),
        (
            "cpp",
            "struct P { int m() { return g(); } };\nint h(int);\nsigned main() {}",
            "P type, m function, main function",
        ),
        ("rust", "use a::{b, c as d}; impl P { fn größe() { g() } }", "b import, d import, größe function"),
        ("go", "var x, y = 1, 2\nfunc (p P) m() { z := g(); _ = z }", "x variable, y variable, m function"),
        ("java", 'class A { String s = "void t() {}"; void m() { g(); } }', "A type, s variable, m function"),
        ("bash", "n=1\nf() {\n  g \"'\n}", "n variable, f function"),
    ],
)
def test_definitions_are_found_in_each_language(language, source, kinds):
    assert ", ".join(f"{one.name} {one.kind}" for one in outline_of(source, language).definitions) == kinds


@pytest.mark.parametrize(
    ("language", "source", "code"),
    [
        ("javascript", "f(`é ${g('x')}`, /'/) // h", "f(   ${g(   )} ,    )     "),
        ("python", "f('😀', x)  # y", "f(   , x)     "),
        ("bash", 'echo "a $(exit)"', "echo    $(exit) "),
        ("ruby", "exit 'a' # b", "exit        "),
    ],
)
def test_strings_and_comments_are_blanked_in_place(language, source, code):
    assert code_only(source, language) == code


@pytest.mark.parametrize(
    ("language", "source"),
    [("python", "".join(" " * depth + "if x:\n" for depth in range(700)) + " " * 700 + '"a'), ("java", "a<" * 20000)],
    ids=["it would crash", "it would take minutes"],
)
def test_a_text_that_a_grammar_cannot_bear_is_not_parsed(language, source):
    assert not outline_of(source, language).is_parsed


def test_sql_is_parsed_in_sqlites_dialect_and_never_run(tmp_path):
    assert is_valid_sql(
        f"SELECT [a b], ';' FROM absent LIMIT 1, 2; ATTACH '{tmp_path}/made' AS a; VACUUM INTO '{tmp_path}/b'"
    )
    assert not any(map(is_valid_sql, ["SELECT 1; SELECT a FROM", "Select all of the names", "-- SELECT 1", ""]))
    assert not list(tmp_path.glob("made")) + list(tmp_path.glob("b"))
