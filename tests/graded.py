"""Grade answers to one task, given as a row."""

from tiny import write_jsonl

from snugfit.tasks.grading import Grader, check_gradable
from snugfit.tasks.task_files import load_tasks
from snugfit.tasks.trust import NO_TRUST


def grade_each(row, answers, timeout=None, trust=NO_TRUST):
    (task,) = load_tasks(write_jsonl("tasks.jsonl", [{"task_id": "a", "prompt": "Write it."} | row]))
    check_gradable([task], trust)
    with Grader(timeout, trust) as grader:
        return [future.result() for future in [grader.submit(task, answer) for answer in answers]]


def grade(row, answer, timeout=None):
    return grade_each(row, [answer], timeout)[0]


def statuses(row, answers, timeout=None):
    return [verdict.status for verdict in grade_each(row, answers, timeout)]
