"""A job does not go on with less than half of its rows, unless the user has asked for that."""

import re

import pytest
from decoded import chat

from snugfit import InputError

SHORT = [chat(f"Say {n}.", "Yes.") for n in range(3)]


@pytest.mark.parametrize(
    "long",
    [
        [chat(f"Say {n}.", "long " * (40 + n)) for n in range(4)],
        [chat(f"Say {n}.", *["long " * 30, "More."] * 8, "Done.") for n in range(4)],  # Rendering stops at the limit.
    ],
)
def test_too_many_long_rows_stop_the_job_and_the_advice_keeps_them_all(prepared, long):
    with pytest.raises(InputError, match=r"4 of 7 rows of `data\.train` are longer") as refusal:
        prepared(SHORT + long, max_length=64)
    needed = int(re.search(r"data\.max_length=(\d+)", str(refusal.value))[1])
    assert len(prepared(SHORT + long, max_length=needed).train) == 7
    assert len(prepared(SHORT + long, max_length=needed - 1).train) < 7
    assert len(prepared(SHORT + long, max_length=64, overlong="drop").train) == 3
    assert len(prepared(SHORT + long[:3], max_length=64).train) == 3


def test_mostly_empty_rows_stop_the_job_but_rated_ones_do_not(prepared):
    empty = [{"prompt": f"Say {n}.", "completion": "", "code": "x = 1"} for n in range(12)]
    with pytest.raises(InputError, match=r"12 of 15 rows of `data\.train` have no prompt or no answer"):
        prepared(SHORT + empty)
    assert len(prepared(SHORT + empty, bad_rows="skip").train) == 3
    assert len(prepared(SHORT + [row | {"completion": "No.", "label": False} for row in empty]).train) == 3
