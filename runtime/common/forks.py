"""Keeps a forked process from hanging on what it inherits.

A fork copies an OpenCL driver's memory but not its threads, so the child may wait for ever in any call to that driver.
It also copies locks that other threads held, and which nobody will release.
"""

import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from texelc.runtime.common.errors import DeviceError, UnsupportedError

T = TypeVar("T")

_driver_started = False
_driver_inherited = False
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_owners: weakref.WeakSet[Any] = weakref.WeakSet()


def driver_inherited() -> bool:
    """Tells whether this process was forked from one in which texelc had started OpenCL."""
    return _driver_inherited


def check_driver() -> None:
    """Raises if OpenCL cannot be used in this process."""
    if _driver_inherited:
        raise DeviceError(
            "this process was forked after OpenCL had started, and a driver does not survive a fork. "
            "Open the model in each worker, and none before the fork (turn off a web server's preloading), "
            'or start workers with multiprocessing.get_context("spawn")'
        )


def start_driver() -> None:
    """Notes that this process is about to call OpenCL, and raises if it cannot."""
    global _driver_started
    check_driver()
    _driver_started = True


def new_lock() -> threading.RLock:
    """Returns a re-entrant lock that is free in a forked child, whichever other thread held it at the fork."""
    _locks.add(lock := threading.RLock())
    return lock


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Does as `functools.cache`, but threads that ask at the same time share one call."""
    lock, remembered = new_lock(), functools.cache(make)

    def get() -> T:
        with lock:
            return remembered()

    return get


def never_free_in_child(owner: object) -> None:
    """Keeps an owner of OpenCL objects alive for good in a forked child, since freeing those calls the driver too."""
    _owners.add(owner)


def refuse_pickling(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{what} holds OpenCL objects, so it cannot be pickled or copied: "
        "save the model, pass the path, and call texelc.load in the other process"
    )


def _exit_before_the_driver() -> None:
    """Ends the process as soon as Python has, since a driver's exit handlers may wait for its threads too."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # Handlers run newest first, and this kind gets the exit status.
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def _after_fork() -> None:
    global _driver_inherited
    _driver_inherited = _driver_started
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # The standard library resets its own locks in this way.
    if _driver_inherited:
        for owner in _owners:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # A list of them would be cleared at exit.
        _exit_before_the_driver()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
