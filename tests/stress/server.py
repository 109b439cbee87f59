"""A server that does everything to its sessions at once, and checks each answer. `watchdog.py` runs it.

Each thread draws its steps from its own seeded generator, and prints a line for each. The schedule is the system's.
"""

import collections
import contextlib
import faulthandler
import gc
import os
import random
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np

from pyqpipe.session import Session
from qpipe_dialect.errors import Error

THREADS, WIDTH, VERSIONS = 4, 64, (1, 2)


def weights(version):
    """Small whole numbers, so that float32 is exact. The versions' files differ in size."""
    rng = np.random.default_rng(version)
    return rng.integers(-1, 2, (WIDTH, WIDTH)), rng.integers(-3, 4, (400 * version, WIDTH))


WEIGHTS = {version: weights(version) for version in VERSIONS}


def same(actual, expected):
    if not np.array_equal(actual, expected):
        raise AssertionError(f"wrong answer: {actual} is not {expected}")


def fail():
    traceback.print_exc()
    os._exit(1)


class Server:
    def __init__(self, folder, targets):
        self.folder, self.targets = Path(folder), targets
        self.sessions = [self.open(random.Random(slot)) for slot in range(4)]
        self.arrays = collections.deque(maxlen=12)  # with their right values; they outlive their sessions
        self.is_armed = False
        for name in "copied", "renamed":
            shutil.copyfile(self.folder / "cpu-1.vmfb", self.folder / f"{name}.vmfb")

    def open(self, rng):
        target, version = rng.choices(self.targets, [6, 1][: len(self.targets)])[0], rng.choice(VERSIONS)
        path = self.folder / f"{target}-{version}.vmfb"
        return Session(path, rng.randint(1, 3), mapped=rng.random() < 0.3, verify=rng.random() < 0.7), version

    def problem(self, rng, entry, x=None):
        """Inputs of a new size, and the right answer. Only the CPU's model has a Loop, and takes no rows."""
        session, version = entry
        on_cpu, numbers = session.target.startswith("cpu"), np.random.default_rng(rng.getrandbits(32))
        rows = rng.randint(0, rng.choice([4, 40, 400])) if on_cpu else rng.randint(1, 8)
        x = numbers.integers(-2, 3, (rows, WIDTH)) if x is None else x
        ids, steps = numbers.integers(0, 400, len(x)), rng.choice([0, 1, 2, 20]) * on_cpu
        matrix, table = WEIGHTS[version]
        return {"x": x.astype(np.float32), "ids": ids, "count": steps}, x @ matrix + table[ids] + steps

    def run(self, rng, entry=None):
        entry = entry or rng.choice(self.sessions)
        inputs, expected = self.problem(rng, entry)
        outputs = entry[0].run(inputs)
        same(outputs["y"], expected)
        same(outputs["version"], [entry[1]] * 100)

    def keep_arrays(self, rng):
        entry = rng.choice(self.sessions)
        inputs, expected = self.problem(rng, entry)
        resident = entry[0].to_device(inputs)
        outputs = entry[0].run_on_device(resident)
        kept = [(outputs["y"], expected), (resident["x"], inputs["x"]), (outputs["version"], [entry[1]] * 100)]
        if entry[0].target.startswith("cpu"):
            kept.append((np.from_dlpack(outputs["y"]), expected))
        self.arrays.append(rng.choice(kept))

    def pass_array(self, rng):
        """From whichever session and thread made it to another."""
        array, values = rng.choice(self.arrays.copy() or [(np.ones(1), [1])])
        same(np.asarray(array), values)
        if len(array.shape) == 2 and 0 < array.shape[0] <= 40:
            entry = rng.choice(self.sessions)
            inputs, expected = self.problem(rng, entry, values.astype(np.int64))
            same(entry[0].run_on_device(inputs | {"x": array})["y"].numpy(), expected)

    def bad_input(self, rng, entry=None):
        entry = entry or rng.choice(self.sessions)
        inputs, _ = self.problem(rng, entry, np.ones((3, WIDTH), int))
        # The first passes the session's checks, and fails the model's own.
        changes = [{"ids": [1, 2]}, {"ids": [0, 1, 10**6]}, {"x": np.ones((3, 5))}, {"x": "text"}, {"y": 1}]
        try:
            entry[0].run(inputs | rng.choice(changes))
        except Error as error:
            return error
        raise AssertionError("bad input was accepted")

    def replace_session(self, rng):
        self.sessions[rng.randrange(len(self.sessions))] = self.open(rng)

    def drop_in_an_exception(self, rng):
        with contextlib.suppress(ZeroDivisionError):
            [self.open(rng), 1 / 0]

    def drop_in_a_cycle(self, rng):
        entry = self.open(rng)
        cycle = [entry, entry[0].run_on_device(self.problem(rng, entry)[0]), self.bad_input(rng, entry)]
        rng.shuffle(cycle)
        cycle.append(cycle)

    def call_from_a_finalizer(self, rng):
        server, own = self, random.Random(rng.random())

        class Finalized:
            def __del__(self):
                if not sys.is_finalizing():
                    server.run(own)

        garbage = Finalized()
        garbage.cycle = garbage

    def collect(self, rng):
        gc.collect(rng.randrange(3))

    def copy_over(self, rng):
        """Other threads copy over the same file meanwhile."""
        path = self.folder / "copied.vmfb"
        shutil.copyfile(self.folder / f"cpu-{rng.choice(VERSIONS)}.vmfb", path)
        try:
            self.adopt(rng, Session(path, rng.randint(1, 2)))
        except Error as error:
            if not any(cause in str(error) for cause in ("damaged", "is empty", "not a compiled model")):
                raise

    def rename_over(self, rng):
        path, next_one = self.folder / "renamed.vmfb", self.folder / f"next-{os.getpid()}-{threading.get_ident()}"
        shutil.copyfile(self.folder / f"cpu-{rng.choice(VERSIONS)}.vmfb", next_one)
        os.replace(next_one, path)
        self.adopt(rng, Session(path, rng.randint(1, 2), mapped=True))

    def adopt(self, rng, session):
        version = int(session.run(self.problem(rng, (session, 1))[0])["version"][0])
        self.sessions[rng.randrange(len(self.sessions))] = session, version

    def fork(self, rng):
        own = random.Random(rng.random())
        if child := os.fork():
            same(os.waitpid(child, 0)[1], 0)
            return
        # A GPU stays with the parent.
        on_gpu = [session for session, _ in self.sessions if not session.target.startswith("cpu")]
        for session in on_gpu:
            with contextlib.suppress(Error):
                self.run(own, (session, 1))
                raise AssertionError("a child used its parent's GPU")
        self.targets = ["cpu"]
        self.sessions = [entry for entry in self.sessions if entry[0] not in on_gpu] or [self.open(own)]
        self.arrays = collections.deque(
            each for each in self.arrays if isinstance(each[0], np.ndarray) or each[0].device.api == "cpu"
        )
        del on_gpu
        for step in own.choices([self.run, self.pass_array, self.keep_arrays, self.replace_session, self.collect], k=6):
            step(own)
        if threading.current_thread().name == "MainThread":
            sys.exit(0)  # with all that Python does at its end
        self.sessions[:] = [self.open(own)]
        self.arrays.clear()
        gc.collect()
        os._exit(0)

    def interrupt(self, rng):
        """Ctrl-C at any point of a step, or a signal's handler that calls a session itself."""
        own, calls = random.Random(rng.random()), rng.random() < 0.3

        def handle(*_):
            if self.is_armed:
                self.is_armed = False
                if not calls:
                    raise KeyboardInterrupt
                self.run(own)

        signal.signal(signal.SIGALRM, handle)
        step = rng.choice([self.run, self.keep_arrays, self.pass_array, self.replace_session, self.drop_in_a_cycle])
        try:
            self.is_armed = True
            signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-5, -2))
            step(random.Random(own.random()))
            self.is_armed = False
        except KeyboardInterrupt as error:
            error.cycle = error  # its frames then die in the collector, after their session

    def serve(self, number, seed, end):
        rng = random.Random(f"{seed} {number}")
        steps = {self.run: 30, self.keep_arrays: 15, self.pass_array: 20, self.bad_input: 6, self.replace_session: 5}
        steps |= dict.fromkeys([self.drop_in_an_exception, self.drop_in_a_cycle, self.call_from_a_finalizer], 2)
        steps |= {self.collect: 2, self.copy_over: 2, self.rename_over: 2, self.fork: 1}
        steps |= {} if number else {self.interrupt: 30}
        try:
            # Each kind comes once at first, so that the shortest run has them all.
            todo = rng.sample(list(steps), len(steps))
            while todo or time.monotonic() < end:
                step = todo.pop() if todo else rng.choices(list(steps), list(steps.values()))[0]
                step(rng)
                os.write(1, f"{number} {step.__name__}\n".encode())
        except Exception:
            fail()


def in_a_finalizer(event):
    """Python drops an interrupt that lands in one. Any other exception there is a failure."""
    if not isinstance(event.exc_value, KeyboardInterrupt):
        sys.__unraisablehook__(event)
        os._exit(1)


def main(folder, seed, seconds, *targets):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    sys.unraisablehook = in_a_finalizer
    sys.setswitchinterval(0.0005)
    server = Server(folder, targets)
    for number in range(1, THREADS):  # These are still at work when the process ends.
        threading.Thread(target=server.serve, args=(number, seed, float("inf")), daemon=True).start()
    server.serve(0, seed, time.monotonic() + float(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
