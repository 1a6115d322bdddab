"""The script of ``meshtrace doctor``, which calls the probe that its plan is named for."""

import logging
import warnings

from meshtrace.capture.declared_step import seed_everything
from meshtrace.doctor import probes
from meshtrace.tracing.meshes import join_mesh
from meshtrace.tracing.rank import Rank


def run_probe(rank: Rank) -> object:
    # Failing is what the probes are for, and torch is loud about it.
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    mesh = join_mesh(rank)
    seed_everything()
    return getattr(probes, rank.plan.name)(mesh)
