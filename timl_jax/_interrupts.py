"""Ctrl-C: where it may strike, and who gets it."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future


def at_a_prompt() -> bool:
    """Tell whether a person is running code piece by piece. Python's prompt, IPython and Jupyter all set `sys.ps1`."""
    return hasattr(sys, "ps1")


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends.

    Short compilations need this too: JAX goes on with one that was interrupted, and crashes if Python exits meanwhile.
    """
    main = threading.current_thread() is threading.main_thread()
    previous = signal.getsignal(signal.SIGINT)
    if not main or not callable(previous):
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if held:
        previous(*held[0])


def in_background[Result](work: Callable[[], Result]) -> Future[Result]:
    """Start work on its own thread. Ctrl-C stops a wait for the result, and Python lets the work end before it exits.

    It is no pool's thread, since a process that is forked from one of those, as a loader's worker is, fails as it ends.
    """
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="timl").start()
    return future
