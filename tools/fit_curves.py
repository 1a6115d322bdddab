"""Fit meshtrace/estimating/curves.json to tables of measured times, and print the fits' errors.

The tables are those that NVIDIA's aiconfigurator publishes (Apache-2.0), as three CSV files:
matmul_bf16.csv (gpu, m, n, k, microseconds), attention_forward_bf16.csv (gpu, batch, seq_len,
heads, head_dim, microseconds) and nccl.csv (gpu, gpus, collective, bytes, microseconds).
"""

import argparse
import csv
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec
import numpy
from least_squares import least_squares

from meshtrace.estimating.curves import AttentionCurve, Curves, LinkCurve, MatmulCurve
from meshtrace.estimating.hardware import Hardware, known_hardware

Rows = list[dict[str, str]]
MEASURED = ("a100-sxm", "h100-sxm", "h200", "b200", "gb200")
#: Each kind's name in the table, and how many times a ring sends the whole.
KINDS = {
    "all_gather": ("all_gather", 1),
    "reduce_scatter": ("reduce_scatter", 1),
    "all_reduce": ("all_reduce", 2),
    "all_to_all": ("alltoall", 1),
}


def columns(rows: Rows, names: str) -> list[numpy.ndarray]:
    return [numpy.array([float(row[name]) for row in rows]) for name in names.split()]


def fitted(kind: type, start: Sequence[float], predict: Callable[[Any], Any], rows: Rows) -> Any:
    (measured,) = columns(rows, "microseconds")

    def errors(logs: numpy.ndarray) -> numpy.ndarray:
        return numpy.log(predict(kind(*numpy.exp(logs))) * 1e6 / measured)

    first = numpy.log(start)
    logs = least_squares(lambda logs: numpy.array([*errors(logs), *(logs - first) * 0.02]), first)
    sizes = abs(numpy.exp(errors(logs)) - 1)
    print(f"  {kind.__name__}: {len(rows)} times, off by {sizes.mean():.1%} on average")
    return kind(*(float(f"{each:.3g}") for each in numpy.exp(logs)))


def matmul(rows: Rows, hardware: Hardware) -> MatmulCurve:
    rows = [row for row in rows if min(int(row[name]) for name in "mnk") >= 128]
    m, n, k = columns(rows, "m n k")
    peaks = (hardware.dense_bf16_tflop_per_s * 1e12, hardware.memory_gb_per_s * 1e9)
    given = (2 * m * n * k, k, 2 * (m * k + n * k + m * n), *peaks)
    return fitted(MatmulCurve, (3, 0.75, 0.8, 64, 5e5, 0.3), lambda c: c.seconds(*given), rows)


def attention(rows: Rows, hardware: Hardware) -> AttentionCurve:
    rows = sorted(rows, key=lambda row: int(row["head_dim"]))
    batch, keys, heads, width = columns(rows, "batch seq_len heads head_dim")
    flops, rate = 2 * batch * heads * keys**2 * width, hardware.dense_bf16_tflop_per_s * 1e12

    def predict(curve: AttentionCurve) -> numpy.ndarray:
        parts = ((width == head, int(head)) for head in numpy.unique(width))
        return numpy.concatenate([curve.seconds(flops[p], keys[p], h, rate) for p, h in parts])

    return fitted(AttentionCurve, (10, 0.6, 300, 1e4, 0.8), predict, rows)


def links(rows: Rows, hardware: Hardware, kind: str) -> dict[int, LinkCurve]:
    (name, rounds), rate = KINDS[kind], hardware.nvlink_gb_per_s_one_way * 1e9

    def fit(count: int) -> LinkCurve:
        own = [row for row in rows if (row["collective"], row["gpus"]) == (name, str(count))]
        sent = columns(own, "bytes")[0] * rounds * (count - 1) / count
        return fitted(LinkCurve, (10, 0.8, 1e6), lambda curve: curve.seconds(sent, rate), own)

    return {count: fit(count) for count in sorted({int(row["gpus"]) for row in rows})}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, curves = parser.parse_args().folder, {}
    names = ("matmul_bf16", "attention_forward_bf16", "nccl")
    tables = [list(csv.DictReader((folder / f"{n}.csv").read_text().splitlines())) for n in names]
    for name in MEASURED:
        print(name)
        hardware = known_hardware()[name]
        own = [[row for row in rows if row["gpu"] == hardware.device_name] for rows in tables]
        by_kind = {kind: links(own[2], hardware, kind) for kind in KINDS}
        curves[name] = Curves(matmul(own[0], hardware), attention(own[1], hardware), by_kind)
    lines = (f'"{name}": {msgspec.json.encode(each).decode()}' for name, each in curves.items())
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    Path(str(files("meshtrace.estimating") / "curves.json")).write_text(text)


if __name__ == "__main__":
    main()
