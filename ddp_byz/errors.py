"""Errors that a user can act on, and the checks that raise them."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """Bad input. The message names the cause and the way out; commands print it alone."""

    exit_code = 2


class BoundError(InputError):
    """A rule or an attack is not defined for this number of workers and attackers."""


class Stopped(Exception):
    """A signal ended a run, which was saved first."""

    exit_code = 130


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the known ones, with the nearest that is."""
    known = list(known)
    if nearest := difflib.get_close_matches(name, known, n=1):
        way_out = f"Did you mean {nearest[0]!r}?"
    else:
        way_out = f"Choose from: {', '.join(known)}." if known else "There are none to choose."
    return InputError(f"Unknown {kind} {name!r}. {way_out}")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` in the block, such as a full disk, into an InputError."""
    try:
        yield
    except OSError as error:
        cause = f"Cannot write {path}: {error.strerror or error}."
        raise InputError(f"{cause} What was saved before is whole.") from error


@contextmanager
def exit_on_error() -> Iterator[None]:
    """For commands: end with the message alone, where a traceback would tell the user nothing."""
    try:
        yield
    except (InputError, Stopped) as error:
        print(error, file=sys.stderr, flush=True)
        raise SystemExit(error.exit_code) from None
    except KeyboardInterrupt:
        raise SystemExit(Stopped.exit_code) from None
