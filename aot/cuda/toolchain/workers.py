"""Compiles on several cores."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any, TypeVar

from aot.processes import end_with_parent

T = TypeVar("T")

_inherited: list[Callable[[], Any]] = []  # only ever filled in a worker


def in_workers(tasks: Sequence[Callable[[], T]], jobs: int) -> Iterator[tuple[int, T]]:
    """Each task's position and result, as they finish."""
    if jobs <= 1 or len(tasks) <= 1:
        yield from ((at, task()) for at, task in enumerate(tasks))
        return
    # Forked workers inherit the tasks, whose graphs may be too deep to pickle.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(min(jobs, len(tasks)), context, _inherit, (tasks, os.getpid()))
    try:
        futures = {pool.submit(_run, at): at for at in range(len(tasks))}
        yield from ((futures[future], future.result()) for future in as_completed(futures))
    finally:
        pool.shutdown(cancel_futures=True)


def _inherit(tasks: Sequence[Callable[[], Any]], parent: int) -> None:
    end_with_parent(parent)
    gc.freeze()  # the parent's garbage may hold GPU objects, which a child cannot free
    _inherited.extend(tasks)


def _run(position: int) -> Any:
    return _inherited[position]()
