"""Runs meshtrace's commands as another system would: seccomp takes features of the kernel away."""

import errno
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager

from tests.builders import ROOT

#: What Docker's default profile refuses, of all that a sandbox could use.
NAMESPACES = ("unshare", "setns", "mount", "pidfd_getfd", "kcmp")
LANDLOCK = ("landlock_create_ruleset",)
#: For each system: the calls that it lacks, and whether its user is an ordinary one.
SYSTEMS = {
    "this": ((), False),
    "ordinary user": ((), True),
    "container": (NAMESPACES, False),
    "container, ordinary user": (NAMESPACES, True),
    "no Landlock": (NAMESPACES + LANDLOCK, False),
    "only Landlock": ((*NAMESPACES, "seccomp"), True),
    "no fence": ((*NAMESPACES, *LANDLOCK, "seccomp"), False),
    "no ptrace": (("ptrace",), False),
}
NOBODY = 65534
#: It may still read everything, since Python itself may be installed in root's home.
AS_NOBODY = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups".split()
AS_NOBODY += [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]


@contextmanager
def system(name):
    """Gives a function that runs a command in a folder, and returns its status, stdout and stderr."""
    drops_root = SYSTEMS[name][1] and os.geteuid() == 0
    command = [*(AS_NOBODY if drops_root else ()), sys.executable, "-m", __name__, name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    variables = {k: v for k, v in os.environ.items() if k != "TORCHINDUCTOR_CACHE_DIR"}
    variables |= {"LOGNAME": "nobody"} if drops_root else {}
    with subprocess.Popen(command, cwd=ROOT, env=variables, **pipes) as process:

        def run(folder, *arguments, **env):
            for path in (folder, *folder.rglob("*")) if drops_root else ():
                os.lchown(path, NOBODY, NOBODY)
            print(json.dumps([str(folder), arguments, env]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield run


def serve(name):
    import pyseccomp

    from meshtrace.cli import main

    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    for call in SYSTEMS[name][0]:
        rules.add_rule(pyseccomp.ERRNO(errno.EPERM if call in NAMESPACES else errno.ENOSYS), call)
    rules.load()
    answers = open(os.dup(1), "w")  # noqa: SIM115
    for folder, arguments, env in map(json.loads, sys.stdin):
        os.chdir(folder)
        os.environ.update(env)
        sys.argv[1:] = arguments
        with tempfile.TemporaryFile("a+") as out, tempfile.TemporaryFile("a+") as err:
            os.dup2(out.fileno(), 1), os.dup2(err.fileno(), 2)
            try:
                main()
            except SystemExit as ending:
                sys.stdout.flush(), out.seek(0), err.seek(0)
                print(json.dumps([ending.code, out.read(), err.read()]), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
