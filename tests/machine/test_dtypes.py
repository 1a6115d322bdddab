"""The dtypes that a GPU takes. The reference is the list that torch tests on real ones."""

import json
import re
import subprocess
import sys

import pytest

from tests.real_runs import SCRIPTS

#: On a CPU, no sample of torch's gets as far as these ops.
SEEN_ON_AN_H100 = {
    *("_amp_foreach_non_finite_check_and_unscale", "_fused_rms_norm", "_prelu_kernel", "uniform"),
    "cholesky",
    *("binary_cross_entropy", "cholesky_inverse", "cholesky_solve", "ormqr", "triangular_solve"),
}


@pytest.mark.long
def test_each_refusal_is_one_that_torch_declares():
    out = subprocess.check_output([sys.executable, SCRIPTS / "declared_dtypes.py"])
    contradicted, without_a_sample = json.loads(out)
    assert not contradicted
    assert set(without_a_sample) <= SEEN_ON_AN_H100


@pytest.mark.parametrize(
    ("call", "bad", "good", "said"),
    [
        ("interpolate(x, scale_factor=2)", "long", "byte", "upsample_nearest2d_cuda.*'Long'"),
        ("normalize(torch.cdist(x, x, 1))", "bfloat16", "float", "_cdist_forward_cuda.*'BFloat16'"),
        ("normalize(torch.fft.rfft(x, 6).real)", "half", "float", r"powers of two, not \[6\]"),
    ],
)
def test_a_dtype_that_a_gpu_lacks_fails_at_the_users_line(traced, call, bad, good, said):
    text = "for loss in losses():\n    x = loss.detach().expand(1, 2, 4, 4).{}(); nn.functional.{}"
    (error,) = traced(text.format(bad, call)).errors
    assert (error.code, error.source) == ("rank-failed", "train.py:22")
    assert re.search(said, error.message)
    assert not traced(text.format(good, call)).findings
