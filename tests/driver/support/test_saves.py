"""After a kill, an interrupt or a full disk at any step of any save, the old or the new result opens whole.

An audit hook sees each call that opens, renames, removes or copies a file. Since a kill runs no more code, the folder
as it stands before such a call is what a kill there leaves.
"""

import errno
import functools
import itertools
import os
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest
from safetensors.numpy import save_file

import pyqpipe
from models import Net, run_onnx
from pyqpipe.commands.measure import save_ranges
from pyqpipe.model import mlir_files
from pyqpipe.model.onnx_export.files import write_model
from pyqpipe.samples import Batch
from pyqpipe.samples.output_arrays import OutputArrays
from pyqpipe.validation.bundle import Bundle

RELEASE = Path(__file__).parents[2] / "release/0.1.0"
INPUTS = {"x": np.ones((1, 64), np.float32)}
_EVENTS = {"open", "os.rename", "os.remove", "os.chmod", "shutil.copyfile", "test.fsync"}
_INSTALLED = (".py", ".pyc", ".css", "METADATA")  # reading these is no step of a save
_watchers = []


def _audit(event, arguments):
    if _watchers and event in _EVENTS and not str(arguments[0]).endswith(_INSTALLED):
        watcher = _watchers.pop()  # so that it does not see its own calls
        try:
            watcher()
        finally:
            _watchers.append(watcher)


sys.addaudithook(_audit)


def watched(watcher, work):
    _watchers.append(watcher)
    try:
        work()
    finally:
        _watchers.clear()


@pytest.fixture(autouse=True)
def _audited_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: sys.audit("test.fsync", descriptor))


def proto(version):
    net = Net(version)
    return net.model(net.MatMul(net.input("x", [1, 64]), net.weight(64, 32), name="y"))


@functools.cache
def model(version):
    return pyqpipe.load(proto(version))


def open_mlir(path):
    return [array.tobytes() for array in pyqpipe.load(path).program.store.values()]


def open_onnx(path):
    onnx.checker.check_model(path)
    return run_onnx(path, INPUTS)["y_out"].tobytes()


def save_outputs(version, path):
    outputs = OutputArrays()
    outputs.add(Batch(INPUTS, 1), {"y": np.full((1, 4), version)})
    outputs.save(path)


def save_statistics(version, path):
    stored = pyqpipe.Calibration.load(RELEASE / "model.stats")
    pyqpipe.Calibration(stored.tensors, version + 1, stored.source).save(path)


@functools.cache
def analysis():
    return pyqpipe.analyze(model(0), "w8", data=INPUTS)


@functools.cache
def compiled(version):
    return pyqpipe.Compiled(RELEASE / ("cpu-x86-64-v2.vmfb", "cpu-arm64-dotprod.vmfb", "cuda-sm_80.vmfb")[version])


SAVES = {
    "a.mlir": (lambda version, path: model(version).save(path), open_mlir),
    "a.onnx": (lambda version, path: model(version).save(path), open_onnx),
    "large.onnx": (lambda version, path: write_model(onnx_ir.from_proto(proto(version)), path, limit=0), open_onnx),
    "a.vmfb": (lambda version, path: compiled(version).save(path), Path.read_bytes),
    "a.toml": (lambda version, path: pyqpipe.Recipe(("w4", "w8", "fp16")[version]).save(path), Path.read_bytes),
    "a.stats": (save_statistics, Path.read_bytes),
    "a.npz": (save_outputs, Path.read_bytes),
    "a.pyz": (lambda version, path: Bundle(path).save([compiled(version)], None, 10), Path.read_bytes),
    "a.html": (lambda version, path: analysis().save(path, f"version {version}"), Path.read_bytes),
    "a.json": (lambda version, path: save_ranges({"node": version}, path), Path.read_bytes),
}


def results(name, tmp_path):
    """What each of three versions opens as, and the names of a save's files."""
    save, read = SAVES[name]
    (folder := tmp_path / "clean").mkdir()
    opened = []
    for version in range(3):
        save(version, folder / name)
        opened.append(read(folder / name))
    assert opened[0] != opened[1] != opened[2]
    return opened, sorted(os.listdir(folder))


def killed_at_each_step(name, version, folder):
    """Saves, and returns copies of the folder as each kill would have left it, each state once."""
    copies = {}

    def copy():
        state = frozenset((each.name, each.read_bytes()) for each in folder.iterdir() if "partial" not in each.name)
        if state not in copies:
            copies[state] = shutil.copytree(folder, folder.with_name(f"{folder.name}-{len(copies)}"))

    watched(copy, lambda: SAVES[name][0](version, folder / name))
    copy()
    return list(copies.values())


@pytest.mark.parametrize("name", SAVES)
def test_a_kill_at_any_step_even_after_an_earlier_kill(name, tmp_path):
    (_, read), (opened, files) = SAVES[name], results(name, tmp_path)
    (folder := tmp_path / "work").mkdir()
    for left in killed_at_each_step(name, 0, folder):
        assert not (left / name).exists() or read(left / name) == opened[0]
    folder = folder.rename(tmp_path / "over")
    first_kills = killed_at_each_step(name, 1, folder)
    assert len(first_kills) >= (4 if len(files) > 1 else 2)
    for left in first_kills:
        before = read(left / name)
        assert before in opened[:2]
        for again in killed_at_each_step(name, 2, left):
            assert read(again / name) in (before, opened[2])
        assert read(left / name) == opened[2]
        assert sorted(each for each in os.listdir(left) if not each.startswith(".partial-")) == files


@pytest.mark.parametrize("fault", ["full once", "full from then on", "interrupt"])
@pytest.mark.parametrize("name", SAVES)
def test_a_fault_at_any_step(name, fault, tmp_path):
    (save, read), (opened, files) = SAVES[name], results(name, tmp_path)
    path = tmp_path / "clean" / name
    for step in itertools.count():
        save(0, path)
        calls = itertools.count()

        def fail(calls=calls, step=step):
            if (call := next(calls)) == step or (call > step and fault == "full from then on"):
                raise KeyboardInterrupt if fault == "interrupt" else OSError(errno.ENOSPC, "No space left on device")

        try:
            watched(fail, lambda: save(1, path))
        except (pyqpipe.Error, KeyboardInterrupt):
            assert read(path) in opened[:2]
        else:
            assert read(path) == opened[1]
        if next(calls) <= step:
            break
    assert step > 3 and sorted(each for each in os.listdir(path.parent) if "partial" not in each) == files


def test_a_model_whose_save_was_cut_short_says_so(tmp_path):
    (folder := tmp_path / "work").mkdir()
    model(0).save(folder / "a.mlir")
    notices = [pyqpipe.load(left / "a.mlir").notices for left in killed_at_each_step("a.mlir", 1, folder)]
    assert ["Rename that to a.safetensors" in " ".join(each) for each in notices] == [False, False, True, False]


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot lock a folder")
def test_two_saves_to_one_name_do_not_mix(tmp_path, monkeypatch):
    path, put_in_place = tmp_path / "a.mlir", mlir_files.put_in_place
    model(0).save(path)
    rival = threading.Thread(target=model(2).save, args=[path])

    def let_the_rival_in(source, target):
        if target.suffix == ".safetensors" and rival.ident is None:
            rival.start()
            rival.join(0.3)
        put_in_place(source, target)

    monkeypatch.setattr(mlir_files, "put_in_place", let_the_rival_in)
    model(1).save(path)
    rival.join()
    assert open_mlir(path) == [array.tobytes() for array in model(2).program.store.values()]


@pytest.mark.parametrize("kept", [None, -20, 30, 3])
def test_another_tools_weights_are_neither_replaced_nor_read(tmp_path, kept):
    model(0).save(tmp_path / "a.mlir")
    save_file({"weight": np.zeros(20)}, weights := tmp_path / "a.safetensors")
    weights.write_bytes(theirs := weights.read_bytes()[:kept])
    with pytest.raises(pyqpipe.Error, match="is not pyqpipe's"):
        model(1).save(tmp_path / "a.mlir")
    with pytest.raises(pyqpipe.Error, match="damaged or truncated" if kept else "was not written by pyqpipe"):
        pyqpipe.load(tmp_path / "a.mlir")
    assert weights.read_bytes() == theirs


def test_our_own_damaged_weights_may_be_replaced(tmp_path):
    model(0).save(tmp_path / "a.mlir")
    os.truncate(tmp_path / "a.safetensors", 100)
    model(1).save(tmp_path / "a.mlir")
    assert open_mlir(tmp_path / "a.mlir") == [array.tobytes() for array in model(1).program.store.values()]


def test_the_data_of_a_renamed_source_is_not_replaced(tmp_path):
    SAVES["large.onnx"][0](0, tmp_path / "a.onnx")
    source = (tmp_path / "a.onnx").rename(tmp_path / "original.onnx")
    with pytest.raises(pyqpipe.Error, match=r"a\.onnx\.data, the data of .*original\.onnx"):
        write_model(onnx_ir.from_proto(proto(1)), tmp_path / "a.onnx", [source], limit=0)


def test_damaged_statistics_are_refused(tmp_path):
    save_statistics(0, path := tmp_path / "a.stats")
    whole = path.read_bytes()
    for damaged in whole[:-1] + bytes([whole[-1] ^ 1]), whole.replace(b'samples\\": 1', b'samples\\": 7'):
        path.write_bytes(damaged)
        with pytest.raises(pyqpipe.Error, match="checksum is wrong"):
            pyqpipe.Calibration.load(path)


def test_a_model_that_an_editor_saved_as_utf_16_opens(tmp_path):
    model(0).save(path := tmp_path / "a.mlir")
    path.write_text(path.read_text(), "utf-16", newline="\r\n")
    assert pyqpipe.load(path).signature == model(0).signature
