"""A made-up project of one-line functions, and a scripted teacher who fixes the bugs that are planted in it."""

import json
import random
import re
from pathlib import Path
from typing import Any

TEST_COMMAND = "python -S run_tests.py {report}"
# A function's name says what it should return. A model has to learn that, and to read the parameters' names.
KINDS = {
    "add_{}": "{a} + {b}",
    "subtract_{}": "{a} - {b}",
    "multiply_{}": "{a} * {b}",
    "share_{}": "{a} // {b}",
    "spare_{}": "{a} % {b}",
    "more_{}": "{a} > {b}",
    "fewer_{}": "{a} < {b}",
    "enough_{}": "{a} >= {b}",
    "same_{}": "{a} == {b}",
    "changed_{}": "{a} != {b}",
    "both_{}": "{a} and {b}",
    "either_{}": "{a} or {b}",
}
GOODS = """apples bags beans bells boats books boots bottles boxes bricks cakes candles cards chairs clocks coats coins
cups doors eggs flags games hats keys lamps maps nails nuts pens pipes plants plates rings ropes seeds shirts shoes
stones tables toys"""
_PARAMETERS = "old new left right stock order first second mine yours here there sold kept due paid lost found top low"
_CASES = ((7, 3), (3, 7), (4, 4), (0, 5), (9, 2))
_RUNNER = '''\
"""Runs every function on its cases, and writes the results as JUnit XML to the file that is named."""
import sys

results = []
for line in open("tests/cases.txt"):
    name, cases = line.split(" ", 1)
    failure = ""
    try:
        names = {}
        exec(open(f"shop/{name}.py").read(), names)
        for a, b, expected in eval(cases):
            assert (found := names[name](a, b)) == expected, f"{found} is not {expected}"
    except Exception as error:
        message = "".join(letter for letter in str(error) if letter not in '<>&"')
        failure = f'<failure message="{message}"/>'
    results.append(f'<testcase classname="shop" name="{name}">{failure}</testcase>')
with open(sys.argv[1], "w") as report:
    report.write(f"<testsuite>{''.join(results)}</testsuite>")
sys.exit(any("<failure" in result for result in results))
'''


def write_project(folder: Path, goods: list[str], seed: int) -> dict[str, str]:
    """Writes a function of each kind for each of the `goods`, and returns what each should return, by its name."""
    rng, results, cases = random.Random(seed), {}, []
    for part in ("shop", "tests"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for good in goods:
        for pattern, expression in KINDS.items():
            name, (a, b) = pattern.format(good), rng.sample(_PARAMETERS.split(), 2)
            results[name] = expression.format(a=a, b=b)
            (folder / "shop" / f"{name}.py").write_text(f"def {name}({a}, {b}):\n    return {results[name]}\n")
            cases.append(f"{name} {[(x, y, eval(expression.format(a=x, b=y))) for x, y in _CASES]}\n")
    (folder / "tests" / "cases.txt").write_text("".join(cases))
    (folder / "run_tests.py").write_text(_RUNNER)
    return results


def teachers_turn(results: dict[str, str], messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the teacher's next message. It reads the failing function, rewrites its last line, and stops."""
    request = next(message["content"] for message in messages if message["role"] == "user")
    name = next(word for word in re.findall(r"\w+", request) if word in results)
    commands = [f"cat shop/{name}.py", f"sed -i 's|return .*|return {results[name]}|' shop/{name}.py"]
    turn = sum(message["role"] == "assistant" for message in messages)
    if turn == len(commands):
        return {"role": "assistant", "content": "Fixed."}
    function = {"name": "bash", "arguments": json.dumps({"command": commands[turn]})}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": f"{turn}", "type": "function", "function": function}],
    }
