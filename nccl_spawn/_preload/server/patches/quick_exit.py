"""Ends a forked rank's exit before the destructors of torch's native libraries.

They only take torch's operators out of its tables, which in a fork copies each page that they
touch, and takes longer than all the rest of a restart. Exit handlers run in reverse order, so those
of whatever is loaded after torch still do.
"""

import ctypes

from ...._rank.import_hook import AfterImport


def _end_here(name: str, module: object) -> None:
    _HOOK.uninstall()
    libc = ctypes.CDLL(None)
    libc.on_exit(libc["_exit"], None)
    libc["__cxa_atexit"](libc.fflush, None, None)


_HOOK = AfterImport(["torch"], _end_here)
install, uninstall = _HOOK.install, _HOOK.uninstall
