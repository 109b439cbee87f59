import errno
import os

import pytest

from pyqpipe.support.files import check_output, writing
from qpipe_dialect.errors import Error


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_files_appear_together_with_normal_permissions(tmp_path):
    (tmp_path / "a.mlir").write_text("old")
    normal = (tmp_path / "a.mlir").stat().st_mode
    with writing(tmp_path / "a.mlir", tmp_path / "a.npz") as (first, second):
        assert (first.parent, second.suffix) == (tmp_path, ".npz")
        first.write_text("one")
        second.write_text("two")
        second.chmod(0o600)
        assert (tmp_path / "a.mlir").read_text() == "old"
    assert contents(tmp_path) == {"a.mlir": "one", "a.npz": "two"}
    assert (tmp_path / "a.npz").stat().st_mode == normal


def test_interrupt_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), writing(tmp_path / "a", tmp_path / "b") as (first, _):
        first.write_text("new")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"a": "old"}


def test_full_disk_names_the_file(tmp_path):
    with pytest.raises(Error, match=r"out\.vmfb: No space left"), writing(tmp_path / "out.vmfb"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing/out", "does not exist"),
        (".", "is a folder"),
        ("model", "overwrite the input"),
        ("soft", "overwrite the input"),
        ("hard", "overwrite the input"),
        ("x" * 300, "too long"),
    ],
)
def test_bad_outputs_are_refused(tmp_path, name, message):
    model = tmp_path / "model"
    model.write_text("weights")
    (tmp_path / "soft").symlink_to(model)
    (tmp_path / "hard").hardlink_to(model)
    with pytest.raises(Error, match=message):
        check_output(tmp_path / name, protect=[tmp_path / "absent", model])


def test_unwritable_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions do not bind root.
    with pytest.raises(Error, match="no permission"):
        check_output(tmp_path / "out")
