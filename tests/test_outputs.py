"""A path that the user names is locked while it is written, and only snugfit's own output is replaced."""

from pathlib import Path

import pytest

from snugfit.errors import InputError
from snugfit.files import claim_output, write_text

OUT = Path("folder", "out.txt")


def write(text, **options):
    with claim_output(OUT, remedy="Choose another --out.", **options):
        write_text(OUT, text)


def test_snugfits_own_file_is_replaced_and_no_lock_is_left():
    write("first")
    write("second")
    assert OUT.read_text() == "second" and list(OUT.parent.iterdir()) == [OUT]


def test_a_file_that_the_user_edited_is_left_alone():
    write("first")
    OUT.write_text("first, corrected")
    with pytest.raises(InputError, match=r"left alone\. Choose another --out"):
        write("second")
    assert OUT.read_text() == "first, corrected"


def test_an_empty_file_is_filled():
    OUT.parent.mkdir()
    OUT.touch()
    write("first")
    assert OUT.read_text() == "first"


def test_an_output_can_recognise_itself():
    OUT.parent.mkdir()
    OUT.write_text("made by snugfit")
    write("mine", is_ours=lambda path: "snugfit" in path.read_text())
    with pytest.raises(InputError, match="left alone"):
        write("third", is_ours=lambda path: "snugfit" in path.read_text())


def test_a_second_writer_is_refused_and_does_not_release_the_first():
    with claim_output(OUT, remedy=""):
        for _ in range(2):
            with pytest.raises(InputError, match="Another process is writing"):
                write("second")
    assert not OUT.exists()
