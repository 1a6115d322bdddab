"""Asking seccomp to stop a process's calls for the gatekeeper, or to refuse them outright."""

import contextlib
import ctypes
import errno
import os
import platform
import re
import resource
from functools import cache
from types import ModuleType
from typing import Any

from meshtrace.machine.files.logs import PAST_THE_OVERLAY
from meshtrace.tracing.fence.kernel import files, network
from meshtrace.tracing.fence.kernel.calls import ARCHITECTURES, checked, libc

#: RLIMIT_LOCKS, which Linux has not enforced since 2.4. It holds the number of a process's view,
#: since children inherit it, threads share it, and the gatekeeper can read it.
VIEW_LIMIT = 10
#: From here on the gatekeeper can give a process a descriptor and its answer in one step.
_OLDEST_LINUX = (5, 14)
#: These are newer than some releases of libseccomp, and have one number on all architectures.
_NEW_CALLS = {
    "fchmodat2": 452,
    "setxattrat": 463,
    "removexattrat": 466,
    "file_setattr": 469,
}
#: These would get past the gatekeeper. Their callers fall back on older calls.
_ABSENT = ("io_uring_setup", "openat2", "setxattrat", "removexattrat", "file_setattr")
_FORBIDDEN = ("mount", "umount2", "open_by_handle_at", "swapon", "acct", "reboot")
#: FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR, which change a file that is open only for reading.
_CHATTR = (0x40086602, 0x401C5820)
_SET_FILTER, _NEW_LISTENER, _UNINTERRUPTED = 1, 8, 32
_NO_NEW_PRIVILEGES, _CLONE_THREAD = 38, 0x10000


@cache
def _seccomp() -> ModuleType:
    import pyseccomp

    return pyseccomp


def number_of(name: str) -> int:
    """Return the number of a system call, which is negative if this architecture lacks it."""
    return _NEW_CALLS.get(name) or _seccomp().resolve_syscall(_seccomp().Arch.NATIVE, name)


def missing_support() -> str | None:
    """Return why this system cannot stop calls for a gatekeeper, as far as is known beforehand."""
    if platform.machine() not in ARCHITECTURES:
        return f"it does not know {platform.machine()}"
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < _OLDEST_LINUX:
        return "it needs Linux 5.14 or later"
    if resource.getrlimit(VIEW_LIMIT)[1] != resource.RLIM_INFINITY:
        return "it needs `ulimit -x unlimited`"
    try:
        _seccomp()
    except (RuntimeError, OSError):
        return "it needs libseccomp"
    with contextlib.suppress(FileNotFoundError), open("/proc/sys/kernel/yama/ptrace_scope") as file:
        if int(file.read()) > (1 if os.geteuid() else 2):
            return "kernel.yama.ptrace_scope lets no process read its child's memory"
    return None


def _add(rules: Any, action: int, names: tuple[str, ...], *conditions: object) -> None:
    for number in map(number_of, names):
        if number >= 0:
            rules.add_rule(action, number, *conditions)


def stop_calls() -> int:
    """Stop this thread's calls and its children's from now on, and return their listener."""
    seccomp = _seccomp()
    rules, argument = seccomp.SyscallFilter(seccomp.ALLOW), seccomp.Arg
    only_if = {
        # With this flag, the call is about a descriptor that is already open.
        "newfstatat": (
            argument(3, seccomp.MASKED_EQ, files.EMPTY_PATH, 0),
            argument(0, seccomp.NE, PAST_THE_OVERLAY),
        ),
        "statx": (argument(2, seccomp.MASKED_EQ, files.EMPTY_PATH, 0),),
        "sendto": (argument(4, seccomp.NE, 0),),
    }
    for name in (*files.ANSWERS, *network.ANSWERS):
        _add(rules, seccomp.NOTIFY, (name,), *only_if.get(name, ()))
    _add(rules, seccomp.ERRNO(errno.ENOSYS), _ABSENT)
    _add(rules, seccomp.ERRNO(errno.EPERM), _FORBIDDEN)
    for request in _CHATTR:
        condition = argument(1, seccomp.MASKED_EQ, 0xFFFFFFFF, request)
        _add(rules, seccomp.ERRNO(errno.ENOTSUP), ("ioctl",), condition)
    try:
        return _load(rules, _NEW_LISTENER | _UNINTERRUPTED)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return _load(rules, _NEW_LISTENER)  # The other flag came with Linux 5.19.


def forbid_processes() -> None:
    """From now on, let this process start threads, and no other process or program."""
    seccomp = _seccomp()
    rules, refuse = seccomp.SyscallFilter(seccomp.ALLOW), seccomp.ERRNO(errno.EPERM)
    _add(rules, refuse, ("fork", "vfork", "execve", "execveat"))
    _add(rules, refuse, ("clone",), seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_THREAD, 0))
    _add(rules, seccomp.ERRNO(errno.ENOSYS), ("clone3",))  # A filter cannot see its flags.
    _load(rules, 0)


def _load(rules: Any, flags: int) -> int:
    """Load a filter with the system call itself.

    libseccomp's own way keeps the listener to itself, and knows too few flags.
    """
    with open(checked(libc.memfd_create(b"filter", 0)), "r+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        code = ctypes.create_string_buffer(text := file.read())
    program = (ctypes.c_size_t * 2)(len(text) // 8, ctypes.addressof(code))
    checked(libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    return checked(libc.syscall(number_of("seccomp"), _SET_FILTER, flags, program))
