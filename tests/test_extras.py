"""A run records the versions of the libraries that it really imports."""

from snugfit.extras import library_versions


def test_a_copy_that_is_shadowed_is_not_reported(tmp_path, monkeypatch):
    (folder := tmp_path / "peft-99.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: peft\nVersion: 99.0\n")
    before = library_versions()
    monkeypatch.syspath_prepend(tmp_path)
    assert before["peft"] != "99.0" and library_versions() == before | {"peft": "99.0"}
