"""Runs a task for each op, in forked processes, which inherit torch and the author's modules."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import IO, Any, TypeVar

import torch

from aot.driver.failures import InternalError
from aot.errors import AuthorError, Origin
from aot.processes import Advance, end_with_parent, unreported
from aot.store.graphs import dump_graph, load_graph

T = TypeVar("T")


def for_each_op(
    task: Callable[[str], T],
    ops: Sequence[str],
    jobs: int,
    progress: Advance = unreported,
) -> tuple[dict[str, T], dict[str, AuthorError]]:
    """The results and the failures, in the ops' order. With no jobs, it stays in this process."""
    outcomes: dict[str, T | AuthorError] = {}
    running = _forked(task, ops, jobs) if jobs else ((op, _attempt(task, op)) for op in ops)
    progress(0, len(ops), ops[: jobs or 1])
    for op, outcome in running:
        outcomes[op] = outcome
        progress(len(outcomes), len(ops), [op for op in ops if op not in outcomes][: jobs or 1])
    ordered = [(op, outcomes[op]) for op in ops]
    return (
        {op: outcome for op, outcome in ordered if not isinstance(outcome, AuthorError)},
        {op: outcome for op, outcome in ordered if isinstance(outcome, AuthorError)},
    )


def _attempt(task: Callable[[str], T], op: str) -> T | AuthorError:
    try:
        return task(op)
    except AuthorError as error:
        return error
    except SystemExit as error:
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        way_out = 'Put a script\'s own work under `if __name__ == "__main__":`.'
        return AuthorError("the code exits", way_out, Origin(frame.f_code.co_filename, line))
    except Exception as error:
        return InternalError.of(error)


def _forked(task: Callable[[str], Any], ops: Sequence[str], jobs: int) -> Iterator[tuple[str, Any]]:
    """Unlike a standard pool, this tells which op crashed its process, and carries on."""
    waiting = list(reversed(ops))
    processes: dict[Connection, BaseProcess] = {}
    # Weights come back through a file, which is mapped, and so take none of this process's memory.
    spools: dict[Connection, IO[bytes]] = {}
    busy: dict[Connection, str] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                if (pipe := next(iter(processes.keys() - busy.keys()), None)) is None:
                    pipe, processes[pipe], spools[pipe] = _start(task)
                busy[pipe] = waiting.pop()
                pipe.send(busy[pipe])
            ready = multiprocessing.connection.wait(list(busy))
            pipe = next(pipe for pipe in busy if pipe in ready)
            try:
                outcome = load_graph(pipe.recv_bytes(), spools[pipe])
            except (EOFError, ConnectionError):
                outcome = _crash(processes.pop(pipe))
            yield busy.pop(pipe), outcome
    finally:
        for process in processes.values():
            process.kill()
            process.join()
        for spool in spools.values():
            spool.close()


def _start(task: Callable[[str], Any]) -> tuple[Connection, BaseProcess, IO[bytes]]:
    ours, theirs = multiprocessing.Pipe()
    spool = tempfile.TemporaryFile()  # noqa: SIM115
    context = multiprocessing.get_context("fork")
    process = context.Process(target=_serve, args=(task, theirs, spool, os.getpid()))
    process.start()
    theirs.close()
    return ours, process, spool


def _serve(task: Callable[[str], Any], pipe: Connection, spool: IO[bytes], parent: int) -> None:
    end_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)  # OpenMP's threads did not survive the fork
    try:
        while True:
            outcome = _attempt(lambda op: dump_graph(task(op), spool), pipe.recv())
            pipe.send_bytes(outcome if isinstance(outcome, bytes) else dump_graph(outcome))
    except (EOFError, ConnectionError):
        pass


def _crash(process: BaseProcess) -> AuthorError:
    process.join()
    status = process.exitcode or 0
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    way_out = "If it ran out of memory, use fewer --jobs. If not, suspect the op's own native code."
    return AuthorError(f"the process that worked on this op died: {cause}", way_out)
