"""`python -m benchmarks everything` covers what snugfit offers, and puts the worst result first."""

import typer

from benchmarks import everything
from benchmarks.command import summaries
from benchmarks.everything.table import Result, table
from snugfit.cli.main import app
from snugfit.recipe.objective_records import OBJECTIVES


def test_every_command_and_objective_has_a_case_or_a_reason():
    covered = {word for name in everything.CASES for word in name.split()}
    left_out = {*typer.main.get_command(app).commands, *OBJECTIVES} - covered
    assert left_out == {"push", "launch"} and all(f"`{name}`" in everything.__doc__ for name in left_out)
    assert "everything" in summaries()


def test_only_selects_cases_and_sizes():
    assert everything.chosen(["prepare", "large"]) == [("prepare fresh", "large"), ("prepare cached", "large")]
    assert everything.chosen(["dpo"]) == [("train dpo", "small"), ("train dpo", "large")]
    assert len(everything.chosen([])) == 2 * len(everything.CASES)


def test_failures_come_first_and_then_the_worst_ratio():
    times = {"fast": 1.0, "slow": 6.0, "broken": None}
    rows = table(Result(name, "Python", "small", seconds, "a peer", 2.0) for name, seconds in times.items())
    cells = [[cell.strip() for cell in row.split("|")[1:3]] for row in rows.splitlines()[2:]]
    assert cells == [["", "broken"], ["3.00", "slow"], ["0.50", "fast"]]
