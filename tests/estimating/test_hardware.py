import pytest

from meshtrace import FormatError, UsageError
from meshtrace.estimating.hardware import find_hardware, known_hardware
from meshtrace.estimating.splits import splits_of

OWN = """\
dense_bf16_tflop_per_s = 100
memory_gib = 24
memory_gb_per_s = 900.5
nvlink_gb_per_s_one_way = 32
network_gb_per_s_per_gpu = 3
gpus_per_host = 4
"""


def test_hardware_is_a_name_or_a_file(tmp_path):
    assert list(known_hardware()) == [
        "a100-sxm",
        "a100-40gb",
        "h100-sxm",
        "h100-hbm2e",
        "h200",
        "b200",
        "gb200",
        "mi300x",
    ]
    (tmp_path / "mine.toml").write_text(OWN)
    own = find_hardware(tmp_path / "mine.toml")
    assert (own.name, own.capacity, own.gpus_per_host) == ("mine", 24 << 30, 4)
    with pytest.raises(UsageError, match=r"unknown hardware 'h100'; choose from a100-sxm, .* TOML"):
        find_hardware("h100")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("memory_gib = 24\n", "", "it lacks memory_gib"),
        ("= 24", "= 0", "memory_gib must be a number from 1e-06 to 16384; got 0"),
        ("= 24", "= 81920", "memory_gib must be a number"),
        ("= 900.5", "= 3.35", "memory_gb_per_s must be a number from 10"),
        ("= 24", "= nan", "got nan"),
        ("= 24", '= "24 GB"', "got '24 GB'"),
        ("= 24", "= true", "got True"),
        ("host = 4", "host = 2.5", "gpus_per_host"),
        ("memory_gib", "memory_gb", "unknown field 'memory_gb'; .* Did you mean 'memory_gib'"),
        ("= 24", "= [", r"Unclosed array|Invalid value"),
    ],
)
def test_a_missing_or_absurd_field_is_named(old, new, cause, tmp_path):
    (tmp_path / "mine.toml").write_text(OWN.replace(old, new))
    with pytest.raises(FormatError, match=rf"mine\.toml: .*({cause})"):
        find_hardware(tmp_path / "mine.toml")


def test_splits_are_all_there_up_to_a_limit():
    found = [tuple(each.values()) for each in splits_of({"a": 2, "b": 3, "c": 2})]
    sizes = range(1, 13)
    assert sorted(found) == [
        (a, b, c) for a in sizes for b in sizes for c in sizes if a * b * c == 12
    ]
    with pytest.raises(UsageError, match="more than 128 ways"):
        splits_of(dict.fromkeys("abcde", 16))
