"""What a server does to a session. Whatever could crash or hang runs in a process of its own."""

import os
import shutil
import subprocess
import sys
import textwrap
import zipfile

import numpy as np
import pytest

import pyqpipe
from devices import need
from models import Net
from pyqpipe import Compiled, Error, Session
from stress import server, watchdog

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")

INPUTS = {"x": np.ones((1, server.WIDTH)), "ids": [7], "count": 0}
PRELUDE = """
import gc, os, shutil, signal, sys, threading, time
import numpy as np
from pyqpipe import Compiled, Error, Session
from stress.server import WEIGHTS

def check(session, version=1):
    matrix, table = WEIGHTS[version]
    assert (session.run({"x": np.ones((1, 64)), "ids": [7], "count": 0})["y"] == matrix.sum(0) + table[7]).all()

def in_a_child(work, fork=os.fork):
    if not (child := fork()):
        signal.alarm(60)
        work()
        sys.exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    watchdog.compile_models(folder, ["cpu"])
    return folder


@pytest.fixture
def python(models):
    def run(code):
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + textwrap.dedent(code)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(command, cwd=models, env=environment, capture_output=True, text=True, timeout=200)
        assert (done.returncode, done.stderr) == (0, "")

    return run


@pytest.fixture
def path(models, tmp_path):
    return shutil.copyfile(models / "cpu-1.vmfb", tmp_path / "model.vmfb")


def version(session):
    return session.run(INPUTS)["version"][0]


def test_everything_at_once(models):
    counts, _ = watchdog.watch(models, ["cpu"], seed=0, seconds=3, patience=200)
    assert counts["fork"] and counts["interrupt"] and counts["pass_array"]


def test_a_forked_child_uses_replaces_and_drops_what_it_inherited(python):
    python("""
        import ctypes
        from pyqpipe.support.files import TemporaryFolder
        folder = TemporaryFolder()
        compiled = Compiled(shutil.copy("cpu-1.vmfb", folder.name), keep=folder)
        sessions = [Session(compiled, threads) for threads in (1, 2, 2)]
        array = sessions[1].to_device({"ids": [7]})["ids"]

        def work():
            del sessions[2]
            check(sessions[0]), check(sessions[1])
            assert array.numpy().tolist() == [7]
            sessions[:] = [Session("cpu-2.vmfb", 2)]
            check(sessions[0], 2)

        for fork in os.fork, ctypes.PyDLL(None).fork:  # the second runs none of Python's hooks
            in_a_child(work, fork)
        check(sessions[2]), check(Session(compiled))""")


def test_a_gpu_stays_with_the_parent(python, models):
    need("vulkan")
    net = Net()
    pyqpipe.compile(net.model(net.Neg(net.input("x", [1]), name="y")), "vulkan").save(models / "vulkan.vmfb")
    python("""
        session = Session("vulkan.vmfb")
        array = session.to_device({"x": [7.0]})["x"]

        def work():
            for attempt in lambda: session.run({"x": [7.0]}), lambda: Session("vulkan.vmfb"), array.numpy:
                try:
                    attempt()
                    os._exit(1)
                except Error as error:
                    assert "fork" in str(error)
            check(Session("cpu-1.vmfb", 2))
            for _ in range(12):  # They get the stacks of the parent's threads, which Mesa waits for at the exit.
                threading.Thread(target=time.sleep, args=(999,), daemon=True).start()

        in_a_child(work)
        assert session.run({"x": array})["y_out"].tolist() == [-7]""")


def test_sessions_are_freed_in_exceptions_and_cycles(python):
    python("""
        before = len(os.listdir("/proc/self/task"))
        for mapped in False, True:
            try:
                [Session("cpu-1.vmfb", 2, mapped=mapped), Compiled("cpu-1.vmfb"), 1 / 0]
            except ZeroDivisionError:
                pass
        for order in 1, -1:
            session = Session("cpu-1.vmfb", 2)
            cycle = [session, session.run_on_device({"x": np.ones((1, 64)), "ids": [7], "count": 2})][::order]
            cycle.append(cycle)
            del session, cycle
            gc.collect()
        while len(os.listdir("/proc/self/task")) > before:  # A thread lingers there just after it is joined.
            time.sleep(0.01)""")


def test_code_that_interrupts_a_call_may_call_sessions_too(python):
    """Two threads, each stopped in its own session's turn as a finalizer would stop it, call both sessions."""
    python("""
        sessions, both = [Session("cpu-1.vmfb", 1), Session("cpu-1.vmfb", 2)], threading.Barrier(2)

        def serve(session):
            def stop(frame, event, _):
                if frame.f_code.co_name == "upload":
                    sys.setprofile(None)
                    both.wait(60)
                    check(sessions[0]), check(sessions[1])
                    stopped.append(session)

            sys.setprofile(stop)
            check(session)

        stopped, other = [], threading.Thread(target=serve, args=sessions[:1])
        other.start(), serve(sessions[1]), other.join()
        assert len(stopped) == 2""")


def test_an_interrupt_wherever_python_looks_for_one(python):
    """That is as a function starts, and after a call. Another thread then shows that no lock stayed taken."""
    python("""
        from concurrent.futures import ThreadPoolExecutor
        sys.unraisablehook = lambda event: event.exc_type is KeyboardInterrupt or sys.__unraisablehook__(event)
        lasting, inputs = Session("cpu-1.vmfb", 1), {"x": np.ones((1, 64)), "ids": [7], "count": 1}

        def interrupt(frame, event, _):
            global left
            if event in ("call", "c_return") and (left := left - 1) == 0:
                raise KeyboardInterrupt

        def use():
            lasting.run(inputs | {"x": lasting.run_on_device(lasting.to_device(inputs))["y"]})

        with ThreadPoolExecutor(1) as other:
            for work in use, lambda: Session("cpu-1.vmfb", 1), lambda: Session("cpu-1.vmfb", 1, mapped=True):
                for place in range(1, 10_000):
                    left = place
                    try:
                        sys.setprofile(interrupt)
                        work()
                        sys.setprofile(None)
                    except KeyboardInterrupt:
                        pass
                    if left > 0:
                        break
                assert 100 < place < 9_999
                other.submit(lambda: (check(lasting), check(Session("cpu-1.vmfb", 1)))).result(60)""")


def test_python_may_exit_while_daemon_threads_are_in_a_call(python):
    python("""
        def serve(session):
            while True:
                check(session)

        for threads in 1, 2, 2:
            threading.Thread(target=serve, args=[Session("cpu-1.vmfb", threads)], daemon=True).start()
        time.sleep(0.1)""")


def test_a_session_goes_on_with_the_model_that_it_loaded(models, path):
    first = Session(path, 2)
    shutil.copyfile(models / "cpu-2.vmfb", path)
    second = Session(path, 2)
    path.write_bytes(b"")
    path.unlink()
    assert (version(first), version(second)) == (1, 2)


def test_sessions_of_one_file_share_its_weights(path):
    first, second = Session(path, 1), Session(path, 2)
    assert first._loaded.memory is second._loaded.memory


def test_a_mapped_file_may_be_renamed_over_but_not_written_to(models, path):
    first = Session(path, 1, mapped=True)
    with open("/proc/self/maps") as maps:
        assert any("r--s" in line and str(path) in line for line in maps)
    Compiled(models / "cpu-2.vmfb").save(path)
    second = Session(path, 1, mapped=True)
    assert (version(first), version(second)) == (1, 2)
    shutil.copyfile(models / "cpu-1.vmfb", path)
    with pytest.raises(Error, match="was written to while this session had it mapped"):
        version(second)


@pytest.mark.parametrize("mapped", [False, True])
def test_damaged_weights_are_refused_unless_the_check_is_off(path, mapped):
    sound, data = Session(path, 1), bytearray(path.read_bytes())
    data[data.index(server.WEIGHTS[1][1][7].astype(np.float32).tobytes()) + 3] ^= 0x40
    path.write_bytes(data)
    with pytest.raises(Error, match="checksum of its weights is wrong"):
        Session(path, mapped=mapped)
    unchecked = Session(path, 1, mapped=mapped, verify=False)
    assert not np.array_equal(unchecked.run(INPUTS)["y"], sound.run(INPUTS)["y"])


def test_any_damaged_byte_is_refused_or_harmless(path):
    whole, expected = path.read_bytes(), Session(path, 1).run(INPUTS)["y"]
    with zipfile.ZipFile(path) as archive:
        headers = [member.header_offset + at for member in archive.infolist() for at in range(0, 70, 3)]
        places = [*headers, *range(archive.start_dir, len(whole), 3), *range(0, len(whole), 1999)]
    for at in places:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 8]) + whole[at + 1 :])
        try:
            session = Session(path, 1)
        except Error as error:
            assert "damaged" in str(error) or "not a compiled model" in str(error)
        else:
            np.testing.assert_array_equal(session.run(INPUTS)["y"], expected)


def test_a_pipe_is_refused_instead_of_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.vmfb")
    with pytest.raises(Error, match="not a regular file"):
        Session(tmp_path / "pipe.vmfb")
