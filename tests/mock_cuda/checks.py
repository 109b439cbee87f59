"""What a server does to its CUDA sessions. Each check runs in a process that has the mock for its driver."""

import ctypes
import gc
import sys
import threading

import numpy as np

from mock_cuda import count, driver
from pyqpipe import Error, Session


def inputs(rows, columns=3):
    return {"x": np.arange(rows * columns * 2, dtype=np.float32).reshape(rows, columns, 2) % 7}


def run(session, *shape):
    """The model of test_driver.py."""
    given = inputs(*shape)
    negated, sums = session.run(given).values()
    np.testing.assert_array_equal(negated, -given["x"].transpose(1, 0, 2), strict=True)
    np.testing.assert_array_equal(sums, given["x"].sum(0), strict=True)


def on_a_new_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def current_context():
    driver().cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p()))
    return context.value


def serving(path):
    driver().cuDevicePrimaryCtxRetain(ctypes.byref(others := ctypes.c_void_p()), 1)
    driver().cuCtxSetCurrent(others)
    session = Session(path)
    for shape in (0, 3), (2, 0), (1, 66000), (66000, 1), (2, 3):
        run(session, *shape)
    assert current_context() == others.value, "the caller's context, of another GPU, was replaced"

    before = count("allocations")
    run(session, 2, 3)
    assert count("allocations") == before, "a second call allocates"
    assert count("write_combined_bytes") == 0

    arrays = [session.run_on_device(session.to_device(inputs(2)))]
    on_a_new_thread(lambda: arrays.append(arrays[0]["sums_out"].numpy()))
    np.testing.assert_array_equal(arrays[1], inputs(2)["x"].sum(0))
    on_a_new_thread(arrays.clear)
    sessions, session = [session], None
    on_a_new_thread(sessions.clear)
    gc.collect()
    assert count("live_bytes") == 0


def fault(path, moment):
    session = Session(path)
    kept = session.run_on_device(inputs(2))
    ctypes.c_long.in_dll(driver(), "mock_fault").value = int(moment)
    for action in lambda: run(session, 2), lambda: run(session, 2), kept["sums_out"].numpy, lambda: Session(path):
        try:
            action()
        except Error as error:
            assert "restart the process" in str(error).lower(), error
        else:
            raise AssertionError("it answered after a fault")


def answers(path, given, results):
    np.savez(results, **Session(path).run(dict(np.load(given))))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    assert count("violations") == 0
