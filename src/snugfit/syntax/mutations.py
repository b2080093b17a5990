"""Find small edits to a function that keep its syntax valid and change what it does, as a slip of the hand would."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tree_sitter import Node

from snugfit.syntax.grammars import GRAMMARS
from snugfit.syntax.trees import parse

_OPERATORS = {
    **{"+": "-", "-": "+", "*": "+", "/": "*", "//": "*", "%": "*", "**": "*", "<<": ">>", ">>": "<<", "&": "|"},
    **{"|": "&", "+=": "-=", "-=": "+=", "*=": "+=", "++": "--", "--": "++"},
    **{"==": "!=", "!=": "==", "===": "!==", "!==": "===", "<": "<= >", "<=": "< >=", ">": ">= <", ">=": "> <="},
    **{"and": "or", "or": "and", "&&": "||", "||": "&&", "-eq": "-ne", "-ne": "-eq", "-lt": "-le -gt"},
    **{"-le": "-lt -ge", "-gt": "-ge -lt", "-ge": "-gt -le", "-z": "-n", "-n": "-z"},
}
_WORD_OPERATORS = {"is": "is not", "is not": "is", "in": "not in", "not in": "in"}
_OPPOSITES = {"True": "False", "true": "false", "min": "max", "any": "all", "break": "continue", "floor": "ceil"}
_OPPOSITES |= {"startswith": "endswith", "startsWith": "endsWith", "lstrip": "rstrip", "lower": "upper"}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}
# The grammars name these constructs alike.
_OPERATION = re.compile(r"(binary|boolean|comparison|augmented|compound|update)_\w+|assignment_(expression|statement)")
_INTEGERS = ("integer", "number", "number_literal", "integer_literal", "int_literal", "decimal_integer_literal")
_ARGUMENTS = ("argument_list", "arguments")
_STATEMENTS = ("expression_statement", "assignment_statement", "inc_statement", "raise_statement", "throw_statement")
_BLOCKS = ("block", "statement_block", "compound_statement", "statement_list")


class Mutation(NamedTuple):
    """An edit that replaces the characters from `start` to `end` of a file with `text`."""

    start: int
    end: int
    text: str
    kind: str

    def applied_to(self, source: str) -> str:
        return source[: self.start] + self.text + source[self.end :]


class Function(NamedTuple):
    """A function that is not inside another, with the edits that could be made to it."""

    name: str
    line: int  # its first line, counting from 1, which is that of its first decorator if it has any
    mutations: list[Mutation]


def functions_in(source: str, language: str) -> Iterator[Function]:
    """Yield the functions of a file that can be mutated. `language` is a key of `GRAMMARS`."""
    waiting = [root] if (root := parse(source, language)) else []
    while waiting:
        node = waiting.pop()
        if _is_rust_test(node, source):
            continue
        if not (node.is_named and node.type in GRAMMARS[language].functions):
            waiting += reversed(node.children)
        elif (body := node.child_by_field_name("body")) and not node.has_error:
            top = node.parent if node.parent and node.parent.type == "decorated_definition" else node
            if mutations := list(_mutations_in(body, source, language)):
                yield Function(_name_of(node, source), top.start_point.row + 1, mutations)


def _mutations_in(body: Node, source: str, language: str) -> Iterator[Mutation]:
    waiting = [body]
    while waiting:
        node = waiting.pop()
        if node.type in GRAMMARS[language].texts or node.type in ("type", "type_annotation"):
            continue
        yield from _mutations_of(node, source)
        waiting += reversed(node.children)


def _mutations_of(node: Node, source: str) -> Iterator[Mutation]:
    text, parent = _text(node, source), node.parent.type if node.parent else ""

    def becomes(other: str, kind: str) -> Mutation:
        return Mutation(node.start_byte, node.end_byte, other, kind)

    is_operator = node.type == "test_operator" or (not node.is_named and _OPERATION.fullmatch(parent))
    if is_operator and text in _OPERATORS:
        yield from (becomes(other, "operator") for other in _OPERATORS[text].split())
    elif is_operator and text in _WORD_OPERATORS:
        yield becomes(_WORD_OPERATORS[text], "operator")
    elif node.type in _INTEGERS and re.fullmatch(r"0|[1-9]\d{0,8}", text):
        yield becomes(str(int(text) + 1), "number")
        if text != "0":
            yield becomes(str(int(text) - 1), "number")
    elif not node.child_count and text in _OPPOSITES and (node.type != "identifier" or _is_called(node)):
        yield becomes(_OPPOSITES[text], "opposite")
    elif node.child_count == 2 and node.children[0].type in ("not", "!", "-"):
        yield becomes(_text(node.children[1], source), "negation")
    elif node.type in _ARGUMENTS:
        yield from _swapped_arguments(node, source)
    elif node.type in _STATEMENTS and parent in _BLOCKS:
        yield from _removed_statement(node, source)


def _swapped_arguments(call: Node, source: str) -> Iterator[Mutation]:
    if len(given := call.named_children) >= 2 and not any(
        re.search("keyword|splat|spread|comment", one.type) for one in given[:2]
    ):
        first, second = given[:2]
        between, texts = source[first.end_byte : second.start_byte], [_text(one, source) for one in given[:2]]
        if texts[0] != texts[1] and "\n" not in source[first.start_byte : second.end_byte]:
            yield Mutation(first.start_byte, second.end_byte, texts[1] + between + texts[0], "arguments")


def _removed_statement(node: Node, source: str) -> Iterator[Mutation]:
    """Yield the removal of a statement that has a line to itself, and is not alone in its block."""
    start, end = source.rfind("\n", 0, node.start_byte) + 1, source.find("\n", node.start_byte) + 1
    statements = [one for one in (node.parent.named_children if node.parent else []) if "comment" not in one.type]
    is_docstring = node.named_child_count == 1 and node.named_children[0].type == "string"
    if source[start:end].strip() == _text(node, source) and len(statements) > 1 and not is_docstring:
        yield Mutation(start, end, "", "statement")


def _is_called(name: Node) -> bool:
    return any(
        after and after.type in _ARGUMENTS for after in (name.next_sibling, name.parent and name.parent.next_sibling)
    )


def _is_rust_test(node: Node, source: str) -> bool:
    before = node.prev_named_sibling if node.type in ("mod_item", "function_item") else None
    while before and before.type == "attribute_item":
        if re.search(r"\btest\b", _text(before, source)):
            return True
        before = before.prev_named_sibling
    return False


def _name_of(function: Node, source: str) -> str:
    """Return the name of a function, or of what it is assigned to, or else "anonymous"."""
    for node in filter(None, (function, function.parent)):
        for field in ("name", "declarator", "left", "key"):
            named = node.child_by_field_name(field)
            if named and (words := re.findall(r"\w+", _text(named, source).partition("(")[0])):
                return words[-1]
    return "anonymous"


def _text(node: Node, source: str) -> str:
    return source[node.start_byte : node.end_byte]
