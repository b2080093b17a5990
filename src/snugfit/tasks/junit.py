"""Read each test's result from JUnit XML, which test runners of every language can write."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple
from xml.etree import ElementTree

_SUITES_BEGIN, _SUITES_END = re.compile(r"<testsuites?[\s>]"), re.compile(r"(?s).*</testsuites?>")
# XML allows neither control characters, such as those of colours, nor a declaration in the middle of a document.
_NOT_XML = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0b\x0c\x0e-\x1f]|<\?xml [^<>]*\?>")
_VAGUE_MESSAGES = ("", "failed", "collection failure")


class Result(NamedTuple):
    status: Literal["passed", "failed", "skipped"]
    message: str = ""


def results_in(report: str) -> dict[str, Result] | None:
    """Return the result of each test by its name, or None if `report` holds no JUnit XML.

    Several reports may follow one another, with other text before and after. Tests of one name are numbered.
    """
    report = _NOT_XML.sub("", report)
    if not ((begin := _SUITES_BEGIN.search(report)) and (end := _SUITES_END.match(report))):
        return None
    try:
        # No DOCTYPE can stand inside an element, so the report cannot define entities.
        cases = list(_cases(ElementTree.fromstring(f"<all>{report[begin.start() : end.end()]}</all>"), ()))
    except (ElementTree.ParseError, RecursionError):
        return None
    results, seen = {}, Counter[str]()
    for name, case in cases:
        seen[name] += 1
        results[name if seen[name] == 1 else f"{name} ({seen[name]})"] = _result(case)
    return results


def _cases(parent: ElementTree.Element, suites: tuple[str, ...]) -> Iterator[tuple[str, ElementTree.Element]]:
    for element in parent:
        if element.tag == "testcase":
            yield _name(element, suites), element
        elif element.tag == "testsuite":
            yield from _cases(element, (*suites, element.get("name", "")))
        elif element.tag == "testsuites":
            yield from _cases(element, suites)


def _name(case: ElementTree.Element, suites: tuple[str, ...]) -> str:
    owner, file = case.get("classname", ""), case.get("file", "")
    module = file.removesuffix(".py").replace("/", ".")
    if file.endswith(".py") and f"{owner}.".startswith(f"{module}."):  # This gives the id that pytest takes.
        owners = [file, *owner.removeprefix(module).split(".")]
    elif owner == "test":  # Node gives every test this class.
        owners = list(suites)
    else:
        owners = [owner]
    return "::".join(filter(None, [*owners, case.get("name", "")]))


def _result(case: ElementTree.Element) -> Result:
    if (failure := next((child for child in case if child.tag in ("failure", "error")), None)) is not None:
        message, details = failure.get("message", "").strip(), (failure.text or "").strip()
        if message.lower() in _VAGUE_MESSAGES and details:
            message = "\n".join(re.findall(r"(?m)^E +(.*)", details)) or details  # pytest marks the error with E.
        return Result("failed", message)
    is_skipped = case.find("skipped") is not None or case.get("status") in ("notrun", "disabled", "skipped")
    return Result("skipped" if is_skipped else "passed")
