"""Why a trace stops, and where in the author's code."""

import contextlib
import functools
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FrameType

import torch

from aot.errors import AuthorError, Origin

_TORCH = str(Path(torch.__file__).parent) + "/"
_NOT_THE_AUTHORS = (_TORCH, str(Path(__file__).parents[1]) + "/", "<frozen")
_TRITON = [f"{x}/" for x in getattr(find_spec("triton"), "submodule_search_locations", ())]
_OPERATORS = f"{_TORCH}fx/experimental/sym_node.py"
_NUMBERS_OWN = (torch.__file__, _OPERATORS)
# The author's code runs inside these; whoever calls them is someone else.
_ENTRIES = ("call_authors_function", "_gradients")
_CALLS_MODULES = "nn/modules/module.py"
_SYMBOLIC_TYPE = re.compile(r"\bSym(Bool|Int|Float)\b")
_PYTHON = sysconfig.get_path("stdlib") + "/"
_raised: ContextVar[list[AuthorError] | None] = ContextVar("raised", default=None)


class EagerError(AuthorError):
    """The function raises at these sizes, compiled or not."""


class UnsupportedError(AuthorError):
    """The function runs an op that has no rule."""


class ValueReadError(AuthorError):
    """The function takes a tensor's value into Python."""


def is_authors(frame: FrameType) -> bool:
    return _is_authors_file(frame.f_code.co_filename)


@functools.cache
def _is_authors_file(file: str) -> bool:
    is_pythons = file.startswith(_PYTHON) and "site-packages" not in file
    return not (is_pythons or file.startswith((*_NOT_THE_AUTHORS, *_TRITON)))


def is_torch_nn(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(f"{_TORCH}nn/")


@functools.cache
def is_in_project(file: str) -> bool:
    """Whether a module's file is the author's own, and not an installed library's."""
    is_installed = "-packages/" in file or file.startswith((_PYTHON, *_NOT_THE_AUTHORS))
    return file.endswith(".py") and not is_installed


def _line_of_author(frames: Iterable[tuple[FrameType, int]]) -> Origin | None:
    """Frames come innermost first. An installed function's own line is that of its outermost."""
    calls: list[tuple[FrameType, int]] = []
    for frame, line in frames:
        file = frame.f_code.co_filename
        if frame.f_code.co_name in _ENTRIES and file.startswith(_NOT_THE_AUTHORS):
            break
        if is_authors(frame) or (is_torch_nn(frame) and not file.endswith(_CALLS_MODULES)):
            calls.append((frame, line))
            if is_authors(frame) and "-packages/" not in file:
                break
    while calls and not is_authors(calls[-1][0]):
        calls.pop()
    if not calls:
        return None
    (frame, line), *inside = reversed(calls)
    # Decorators' wrappers would double the chain, and say nothing.
    named = [x for x in inside[:-1] if "<locals>" not in x[0].f_code.co_qualname] + inside[-1:]
    return Origin(frame.f_code.co_filename, line, tuple(_call(x.f_code, at) for x, at in named))


@functools.lru_cache(maxsize=1 << 12)
def _call(code: CodeType, line: int) -> tuple[Origin, str]:
    return Origin(code.co_filename.rpartition("-packages/")[2], line), code.co_qualname


def current_line() -> Origin | None:
    """The innermost line of the author's that is running, with the calls that it has made."""
    return _line_of_author(traceback.walk_stack(sys._getframe()))


def failing_line(error: BaseException) -> Origin | None:
    return _line_of_author(reversed(list(traceback.walk_tb(error.__traceback__))))


def is_asked_by_torch() -> bool:
    """Whether the innermost code that is not a number's own method is torch's."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file not in _NUMBERS_OWN and not file.startswith(_NOT_THE_AUTHORS[1]):
            return file.startswith(_TORCH)
    return False


def is_computed_by_author() -> bool:
    """Whether the code that applies an operator to a number is the author's own."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    skipped = (_OPERATORS, sys._getframe(1).f_code.co_filename)
    return is_authors(next(frame for frame in frames if frame.f_code.co_filename not in skipped))


def refuse(cause: str, way_out: str) -> AuthorError:
    return watched(AuthorError(cause, way_out, current_line()))


def watched(error: AuthorError) -> AuthorError:
    if (raised := _raised.get()) is not None:
        raised.append(error)
    return error


@contextlib.contextmanager
def refusals_upheld() -> Iterator[None]:
    """An author's `except` that catches one would take a way that eager does not."""
    raised: list[AuthorError] = []
    token = _raised.set(raised)
    try:
        yield
    finally:
        _raised.reset(token)
    for error in raised:
        if error.__traceback__ and is_authors(error.__traceback__.tb_frame):
            raise error


def as_authors(error: BaseException, otherwise_at: Origin | None) -> AuthorError:
    if isinstance(error, AuthorError):
        return type(error)(error.cause, error.way_out, error.origin or otherwise_at)
    cause = f"the function raises {type(error).__name__}: {error}".partition("\n")[0]
    origin = failing_line(error) or otherwise_at
    if isinstance(error, TypeError) and _SYMBOLIC_TYPE.search(cause):
        # Eager has a plain value there, so this says nothing about the sizes that it takes.
        way_out = (
            "That call needs a plain value. Use Python's operators, `math` or a tensor op, "
            "or fix the number at build time, in `args` or `constants`."
        )
        return AuthorError(cause, way_out, origin)
    return EagerError(cause, "", origin)
