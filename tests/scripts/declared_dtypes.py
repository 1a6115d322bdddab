"""Holds the table of dtypes that a GPU lacks against those that torch declares for its own tests.

It prints the refusals that torch's list contradicts, and the table's ops that no sample bears out.
"""

import contextlib
import itertools
import json
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode

from meshtrace._torch.modes import operands
from meshtrace.machine.gpu import dtypes

wrong, right = set(), set()


class Checking(TorchDispatchMode):
    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        try:
            dtypes.check(op, operands(args, kwargs or {}))
        except NotImplementedError:
            self.found.add(op._opname)
            raise
        return op(*args, **(kwargs or {}))


warnings.simplefilter("ignore")
for op, dtype in itertools.product(op_db, dtypes._NAMES):
    found = wrong if dtype in op.supported_dtypes("cuda") else right
    # A solver's samples can be made only in a dtype that it takes.
    is_cast = found is right and op.name.startswith("linalg.")
    with contextlib.suppress(Exception):
        samples = op.sample_inputs("cpu", torch.float32 if is_cast else dtype)
        for each in itertools.islice(samples, 2 if found is wrong else 40):
            with contextlib.suppress(Exception), Checking(found):
                op.op(each.input.to(dtype) if is_cast else each.input, *each.args, **each.kwargs)
unfounded = {name for names in dtypes._LACKING.values() for name in names.split()} - right
print(json.dumps([sorted(wrong), sorted(unfounded)]))
