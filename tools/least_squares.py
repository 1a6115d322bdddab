"""Levenberg-Marquardt with numerical slopes."""

from collections.abc import Callable

import numpy

Array = numpy.ndarray


def slopes_at(residuals: Callable[[Array], Array], point: Array, step: float) -> Array:
    here = residuals(point)
    return numpy.array([residuals(point + u) - here for u in numpy.eye(len(point)) * step]).T / step


def least_squares(residuals: Callable[[Array], Array], start: Array, rounds: int = 60) -> Array:
    point, damping = start, 1.0
    for _ in range(rounds):
        here, slopes = residuals(point), slopes_at(residuals, point, 1e-5)
        normal = slopes.T @ slopes + damping * numpy.eye(len(point))
        tried = point - numpy.linalg.solve(normal, slopes.T @ here).clip(-1, 1)
        is_better = (residuals(tried) ** 2).sum() < (here**2).sum()
        point, damping = (tried, damping / 3) if is_better else (point, damping * 5)
    return point
