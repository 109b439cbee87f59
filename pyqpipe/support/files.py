"""Output files that are written whole or not at all, and never over an input."""

import os
import re
import secrets
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from qpipe_dialect.errors import Error

StrPath = str | os.PathLike[str]


class TemporaryFolder:
    """Like `tempfile.TemporaryDirectory`, but a forked child that drops it or exits leaves it to the parent."""

    def __init__(self) -> None:
        self.name = tempfile.mkdtemp(prefix="pyqpipe-")
        self.cleanup = weakref.finalize(self, _remove_folder, self.name, os.getpid())


def _remove_folder(name: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(name, ignore_errors=True)


def check_output(path: StrPath, protect: Iterable[StrPath] = ()) -> None:
    """Refuse, before any long work, a path that cannot be written or that is one of the inputs in `protect`."""
    path = Path(path)
    try:
        if path.is_dir():
            raise Error(f"Cannot write {path}: it is a folder. Give a file name.")
        if path.exists() and not path.is_file():
            raise Error(f"Cannot write {path}: it is not a regular file. Give another name.")
        folder = _destination(path).parent
        if not folder.is_dir():
            raise Error(f"Cannot write {path}: the folder {folder} does not exist. Create it, or give another path.")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise Error(f"Cannot write {path}: no permission to write in {folder}. Give another path.")
        for source in protect:
            if path.exists() and os.path.exists(source) and path.samefile(source):
                raise Error(f"Cannot write {path}: it would overwrite the input {source}. Give another name.")
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Give another path.") from error


@contextmanager
def writing(
    *paths: StrPath, protect: Iterable[StrPath] = (), install: Callable[..., None] | None = None
) -> Iterator[list[Path]]:
    """Yield an empty temporary file beside each of `paths`, and move them into place if the block succeeds.

    No system renames two files at once. Files that belong together give `install`, which gets the temporary files,
    and moves them in steps after each of which the old or the new set opens whole.
    """
    protect = list(protect)
    for path in paths:
        check_output(path, protect)
    targets = [_destination(path) for path in paths]
    if len(set(targets)) < len(targets):
        raise Error(f"Cannot write {' and '.join(map(str, paths))}: they are one file. Give each its own name.")
    temporaries = [_beside(target) for target in targets]
    try:
        for temporary in temporaries:
            temporary.touch(exist_ok=False)
        mode = temporaries[0].stat().st_mode if temporaries else 0
        yield list(temporaries)
        for temporary in temporaries:
            # Some writers replace the file with a private one of their own.
            if temporary.stat().st_mode != mode:
                temporary.chmod(mode)
        if install:
            with _alone_in(targets[0].parent):
                install(*temporaries)
        else:
            for temporary, target in zip(temporaries, targets, strict=True):
                put_in_place(temporary, target)
    except OSError as error:
        names = {str(temporary): str(path) for temporary, path in zip(temporaries, paths, strict=True)}
        named = [str(name) for name in (error.filename, error.filename2) if name is not None]
        ours = [names[name] for name in named if name in names]
        culprit = " and ".join(ours or names.values())
        other = f" ({named[0]})" if named and not ours else ""
        raise Error(
            f"Cannot write {culprit}: {error.strerror or error}{other}. Check the free space and the permissions."
        ) from error
    finally:
        for temporary in temporaries:
            with suppress(OSError):
                temporary.unlink()


def _destination(path: StrPath) -> Path:
    """Links are written through, as `open` would."""
    return Path(os.path.realpath(path))


def _beside(target: Path) -> Path:
    # The suffix stays, since writers such as np.savez and onnx.save go by it.
    return target.with_name(f".partial-{secrets.token_hex(6)}{target.suffix}")


def flush(path: Path) -> None:
    """For what is to replace a user's file: a full disk may show only now, and the power may fail after the rename."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def put_in_place(source: Path, target: Path) -> None:
    target = _destination(target)
    if target.exists():
        flush(source)
    os.replace(source, target)


def pending(path: Path, key: str) -> Path:
    """Where the next content of `path` waits while the file that refers to it is replaced. `key` is hexadecimal."""
    path = _destination(path)
    return path.with_name(f"{path.name}.pending-{key[:16]}")


def remove_pending(path: Path) -> None:
    """Once a save is complete, nothing needs what it, or an earlier one that was killed, has left."""
    path = _destination(path)
    with suppress(OSError):
        for each in path.parent.iterdir():
            if re.fullmatch(rf"{re.escape(path.name)}\.pending-[0-9a-f]{{16}}", each.name):
                each.unlink()


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Two saves to one name must not mix their steps. Windows, and some network drives, cannot lock a folder."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile shares it
        yield
