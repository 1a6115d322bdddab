"""Runs in the place of each Python that a launch command starts.

It gives its arguments, folder, variables and open files to the dispatcher, which runs them in a
fork that already has torch. It then exits as that fork does. To start fast, it imports little.
"""

import json
import os
import socket
import sys

#: Linux passes at most 253 descriptors in one message.
MOST_FILES = 250

if __name__ == "__main__":
    numbers = (int(name) for name in os.listdir("/proc/self/fd"))
    files = sorted(n for n in numbers if os.path.lexists(f"/proc/self/fd/{n}"))[:MOST_FILES]
    request = [sys.argv[2:], os.getcwd(), dict(os.environ), os.getppid(), files]
    with socket.socket(socket.AF_UNIX) as dispatcher:
        dispatcher.connect(f"\0{sys.argv[1]}")
        socket.send_fds(dispatcher, [b"f"], files)
        dispatcher.sendall(json.dumps(request).encode() + b"\n")
        sys.exit(ord(dispatcher.recv(1) or b"\1"))
