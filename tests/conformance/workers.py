"""Calls that may crash or hang, each in a fork of one long-lived process that has imported pyqpipe.

A fork takes milliseconds, and a kernel that writes out of bounds cannot spoil the calls after it.
"""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import traceback

os.environ.setdefault("GALLIVM_PERF", "nopt")  # lavapipe would take longer to optimize a shader than to run it
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pyqpipe.validation.validate", "pyqpipe.compression"])


class Crash(Exception):
    """The call raised an exception, killed its process, or did not end."""


def describe(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    first = (str(error).strip().splitlines() or [""])[0]
    return f"{type(error).__name__} at {os.path.basename(place.filename)}:{place.lineno}: {first[:300]}"


def _serve(pipe, folder, function, arguments):
    os.setpgid(0, 0)  # so that its iree-compile ends with it
    tempfile.tempdir = folder
    try:
        pipe.send((True, function(*arguments)))
    except Exception as error:
        pipe.send((False, describe(error)))


def isolated(function, *arguments, seconds=300):
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    with receiver, tempfile.TemporaryDirectory(prefix="conformance-") as folder:
        process = _CONTEXT.Process(target=_serve, args=(sender, folder, function, arguments), daemon=True)
        with sender:
            process.start()
        try:
            if not receiver.poll(seconds):
                raise Crash(f"no end after {seconds} seconds")
            succeeded, result = receiver.recv()
        except EOFError:
            process.join()
            code = process.exitcode
            raise Crash(signal.strsignal(-code) if code < 0 else f"exit code {code}") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
    if not succeeded:
        raise Crash(result)
    return result
