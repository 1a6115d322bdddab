"""Wall time of one 4-rank gloo test: on meshtrace.run, warm, and on torch's DTensorTestBase."""

import statistics
import time
import unittest

import torch
from sizes import is_tiny
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms

import meshtrace


def body(mesh):
    whole = torch.arange(64.0).reshape(8, 8)
    rows = distribute_tensor(whole, mesh, [Shard(0)])
    torch.testing.assert_close((rows @ rows).full_tensor(), whole @ whole)


class Stock(DTensorTestBase):
    world_size = 4

    @with_comms
    def test(self):
        body(self.build_device_mesh())


def stock():
    result = unittest.TestResult()
    Stock("test").run(result)
    assert result.wasSuccessful() and not result.skipped, (result.errors, result.skipped)


def seconds(action, runs):
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


if __name__ == "__main__":
    runs = 1 if is_tiny(__doc__) else 5
    meshtrace.run(body, {"tp": 4})
    ours, theirs = seconds(lambda: meshtrace.run(body, {"tp": 4}), runs), seconds(stock, runs)
    print(f"meshtrace.run {ours:.2f} s, DTensorTestBase {theirs:.1f} s, ratio {ours / theirs:.3f}")
