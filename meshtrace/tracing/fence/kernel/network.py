"""The gatekeeper's answers to system calls on sockets: a job may reach only what it listens on."""

import errno
import ipaddress
import os
import secrets
import socket
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from meshtrace.machine.files.operations import Operations
from meshtrace.machine.files.overlay import failure
from meshtrace.machine.files.refusals import LOOK_UP, Reason, Refused
from meshtrace.tracing.fence.kernel.calls import Call, signed
from meshtrace.tracing.fence.kernel.files import FileCall

#: libc asks these for the names of users and groups.
_NAME_SERVICES = ("/run/nscd/", "/run/nslcd/", "/run/systemd/userdb/", "/var/lib/sss/pipes/nss")
_LISTENING, _DNS_PORT = "0A", 53
_LONGEST_ADDRESS, _LONGEST_PATH = 128, 107
#: The size of a ``struct mmsghdr``, which starts with an address and its length.
_MESSAGE_BYTES, _MAX_MESSAGES = 64, 1024


@dataclass
class OwnSockets:
    """The sockets that the processes of one run have made to be connected to."""

    inodes: set[int] = field(default_factory=set)
    #: The addresses of Unix sockets that have no file.
    names: set[bytes] = field(default_factory=set)


def _listening_on(port: int) -> Iterator[int]:
    """Yield the inodes of the sockets that listen on a port.

    The kernel lists these first, and the others slowly.
    """
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table) as lines:
            next(lines)
            for columns in map(str.split, lines):
                if columns[3] != _LISTENING:
                    break
                if int(columns[1].rpartition(":")[2], 16) == port:
                    yield int(columns[9])


def _is_this_host(host: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    try:
        with socket.socket(socket.AF_INET if host.version == 4 else socket.AF_INET6) as probe:
            probe.bind((str(host), 0))
    except OSError:
        return False
    return True


class SocketCall:
    """Each public method answers one system call, and takes that call's arguments."""

    def __init__(self, call: Call, operations: Operations, own: OwnSockets) -> None:
        self._call, self._operations, self._own = call, operations, own
        self._files, self._view = FileCall(call, operations), operations.overlay.view

    def _address(self, pointer: int, size: int) -> tuple[int, bytes]:
        """Return the family of a ``struct sockaddr``, and the rest of it."""
        if not pointer or not 2 <= signed(size) <= _LONGEST_ADDRESS:
            return socket.AF_UNSPEC, b""
        data = self._call.read(pointer, signed(size))
        return struct.unpack_from("H", data)[0], data[2:]

    def _repeat(self, action: str, backing: str) -> None:
        if len(path := os.fsencode(backing)) > _LONGEST_PATH:
            raise failure(errno.ENAMETOOLONG)
        data = struct.pack("H", socket.AF_UNIX) + path + b"\0"
        self._call.repeat(action, 1, data, [len(data)])

    def listen(self, descriptor: int, *_: int) -> None:
        self._own.inodes.add(os.stat(f"/proc/{self._call.pid}/fd/{signed(descriptor)}").st_ino)
        self._call.proceed()

    def bind(self, _: int, pointer: int, size: int, *__: int) -> None:
        family, name = self._address(pointer, size)
        if family != socket.AF_UNIX or not (path := _path_in(name)):
            self._own.names.add(name)
            return self._call.proceed()
        place, overlay = self._files.place_of(path, follow=False), self._operations.overlay
        if place.is_direct and overlay.is_scratch(place):
            return self._call.proceed()
        if place.mode is not None:
            raise failure(errno.EADDRINUSE)
        backing = f"{self._view.run}/{secrets.token_hex(4)}"  # An address has little room.
        self._operations.give_backing(place, backing)
        self._repeat(f"make the socket {place.path}", backing)

    def connect(self, _: int, pointer: int, size: int, *__: int) -> None:
        family, name = self._address(pointer, size)
        self._require_own(family, name, "connect to")
        path = _path_in(name) if family == socket.AF_UNIX else None
        if path and not (place := self._files.place_of(path)).is_direct:
            return self._repeat(f"connect to {place.path}", place.existing())
        self._call.proceed()

    def sendto(self, *arguments: int) -> None:
        self._require_own(*self._address(*arguments[4:]), "send to")
        self._call.proceed()

    def sendmmsg(self, _: int, messages: int, count: int, *__: int) -> None:
        for index in range(min(signed(count), _MAX_MESSAGES)):
            address = struct.unpack("QI", self._call.read(messages + index * _MESSAGE_BYTES, 12))
            self._require_own(*self._address(*address), "send to")
        self._call.proceed()

    def _require_own(self, family: int, name: bytes, verb: str) -> None:
        if self._view.network or family in (socket.AF_UNSPEC, socket.AF_NETLINK):
            return
        is_own, target = False, f"an address of the family {family}"
        reason: Reason = "network"
        if family == socket.AF_UNIX and (path := _path_in(name)):
            backing, target = self._files.place_of(path).existing(), path
            if backing.startswith(_NAME_SERVICES):
                return
            is_own = backing.startswith(f"{self._view.root}/")
        elif family == socket.AF_UNIX:
            is_own, target = name in self._own.names, f"the socket @{os.fsdecode(name[1:])}"
        elif family in (socket.AF_INET, socket.AF_INET6):
            host = ipaddress.ip_address(name[2:6] if family == socket.AF_INET else name[6:22])
            host, port = getattr(host, "ipv4_mapped", None) or host, int.from_bytes(name[:2])
            if port == _DNS_PORT:
                raise Refused("network", LOOK_UP)
            if not port and not self._view.is_trial:
                return  # Nothing can be sent there. libc does this to sort a host's addresses.
            listening = set(_listening_on(port)) if _is_this_host(host) else None
            is_own = bool(listening and listening <= self._own.inodes)
            if listening == set() and verb == "connect to":
                reason = "no server"  # The job may be waiting for one that it has started.
            target = f"{host}:{port}" if host.version == 4 else f"[{host}]:{port}"
        if self._view.is_trial or not is_own:
            raise Refused(reason, f"{verb} {target}")


def _path_in(name: bytes) -> str:
    return os.fsdecode(name.partition(b"\0")[0])


ANSWERS: dict[str, Callable[..., None]] = {
    "listen": SocketCall.listen,
    "bind": SocketCall.bind,
    "connect": SocketCall.connect,
    "sendto": SocketCall.sendto,
    "sendmmsg": SocketCall.sendmmsg,
    "sendmsg": lambda call, descriptor, message, *_: call.sendmmsg(descriptor, message, 1),
}
