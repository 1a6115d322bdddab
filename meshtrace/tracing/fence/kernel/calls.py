"""A system call that the kernel holds until the gatekeeper answers. See seccomp_unotify(2)."""

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import struct
from collections.abc import Sequence
from typing import NamedTuple, Self

from meshtrace.machine.files.overlay import failure
from meshtrace.machine.files.refusals import Refused

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long

_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_REQUEST, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_NEW_DESCRIPTOR = struct.Struct("QIIII")
_CONTINUE = 1
_AT_GIVEN_NUMBER, _AS_THE_RESULT = 1, 2
_PATH_MAX = 4096
_SEIZE, _INTERRUPT, _DETACH, _GET_REGISTERS, _SET_REGISTERS = 0x4206, 0x4207, 17, 0x4204, 0x4205
_STOPPED_BY_US, _ALL_THREADS = 128, 0x40000000
#: ERESTARTNOINTR: the kernel makes the call again, from the registers as they are then.
_RESTART = 513
#: A function may keep data this far below its stack pointer.
_RED_ZONE = 128


class Architecture(NamedTuple):
    #: Where the stack pointer and a call's first three arguments are among the registers.
    stack: int
    arguments: tuple[int, int, int]
    stat_bytes: int


ARCHITECTURES = {
    "x86_64": Architecture(19, (14, 13, 12), 144),
    "aarch64": Architecture(31, (0, 1, 2), 128),
}


def checked(result: int) -> int:
    """Return what a function of libc returned, or raise its error."""
    if result < 0:
        raise failure(ctypes.get_errno())
    return result


def signed(argument: int) -> int:
    return ctypes.c_int(argument).value


def share_a_core(listener: int, *, is_on: bool) -> None:
    """Have the kernel switch straight between a caller and the gatekeeper, from Linux 6.6."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, _SET_FLAGS, int(is_on))


class Call:
    """Exactly one of ``proceed``, ``finish``, ``fail``, ``give`` and ``repeat`` answers it."""

    def __init__(self, listener: int) -> None:
        fcntl.ioctl(listener, _RECEIVE, request := bytearray(_REQUEST.size))
        self._listener, self._memory = listener, -1
        #: ``pid`` is that of the thread.
        self._id, self.pid, _, self.number, _, _, *self.arguments = _REQUEST.unpack(request)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._memory >= 0:
            os.close(self._memory)

    def _opened_memory(self) -> int:
        if self._memory < 0:
            self._memory = os.open(f"/proc/{self.pid}/mem", os.O_RDWR)
        return self._memory

    def read(self, address: int, size: int) -> bytes:
        memory = self._opened_memory()
        try:
            return os.pread(memory, size, address)
        except (OSError, OverflowError):
            raise failure(errno.EFAULT) from None

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self._opened_memory(), data, address)

    def text(self, address: int) -> str:
        for size in (256, _PATH_MAX):
            text, end, _ = self.read(address, size).partition(b"\0")
            if end:
                return os.fsdecode(text)
        raise failure(errno.ENAMETOOLONG)

    def fact(self, file: str, name: str) -> str:
        """Return one value of a file such as ``/proc/PID/status``."""
        with open(f"/proc/{self.pid}/{file}", errors="replace") as lines:
            return next(line.split()[1] for line in lines if line.startswith(f"{name}:"))

    def _respond(self, value: int, error: int, flags: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # The process has been killed.
            fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(self._id, value, -error, flags))

    def proceed(self) -> None:
        """Let the kernel carry out the call as it is."""
        self._respond(0, 0, _CONTINUE)

    def finish(self, value: int = 0) -> None:
        self._respond(value, 0, 0)

    def fail(self, error: int) -> None:
        self._respond(0, error, 0)

    def give(self, descriptor: int, flags: int) -> None:
        """Move a descriptor of ours to the process, as the call's result."""
        self._move(descriptor, _AS_THE_RESULT, 0, flags)

    def replace_descriptor(self, number: int, descriptor: int, flags: int) -> None:
        """Move a descriptor of ours to the process, in place of its descriptor ``number``."""
        self._move(descriptor, _AT_GIVEN_NUMBER, number, flags)

    def _move(self, descriptor: int, how: int, number: int, flags: int) -> None:
        try:
            request = _NEW_DESCRIPTOR.pack(self._id, how, descriptor, number, flags & os.O_CLOEXEC)
            fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, request)
        finally:
            os.close(descriptor)

    def repeat(self, action: str, position: int, data: bytes, more: Sequence[int] = ()) -> None:
        """Have the process make the call again, with one argument pointing to ``data``.

        That is for what only the process itself can do, such as chdir. ``more`` replaces the
        arguments that follow, and ``action`` is for the message if ptrace is not allowed.
        """
        machine = ARCHITECTURES[platform.machine()]
        if self._ptrace(_SEIZE) < 0:
            raise Refused("tracer", action)
        self._ptrace(_INTERRUPT)
        self.fail(_RESTART)
        # It only looks, so that the exit of a child of ours is still there to be reaped.
        event = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT | _ALL_THREADS)
        if event is None or event.si_code != os.CLD_TRAPPED:
            return
        registers = (ctypes.c_uint64 * 64)()
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
        is_our_stop = event.si_status >> 8 == _STOPPED_BY_US
        try:
            if is_our_stop:
                checked(self._ptrace(_GET_REGISTERS, 1, ctypes.addressof(vector)))
                address = (registers[machine.stack] - _RED_ZONE - len(data)) & ~15
                self.write(address, data)
                for index, value in enumerate((address, *more), position):
                    registers[machine.arguments[index]] = value
                checked(self._ptrace(_SET_REGISTERS, 1, ctypes.addressof(vector)))
        finally:
            self._ptrace(_DETACH, 0, 0 if is_our_stop else event.si_status)

    def _ptrace(self, request: int, address: int = 0, data: int = 0) -> int:
        return libc.ptrace(request, self.pid, ctypes.c_void_p(address), ctypes.c_void_p(data))
