"""Opt-in remedies for collectives that should not be there. Importing this changes nothing."""

from meshtrace.sharding.installing import install, register_rule, uninstall
from meshtrace.sharding.rule_check import RuleReport, check_rule
from meshtrace.sharding.rules import TensorInfo
from meshtrace.sharding.subclass import DTensorBase

__all__ = [
    "DTensorBase",
    "RuleReport",
    "TensorInfo",
    "check_rule",
    "install",
    "register_rule",
    "uninstall",
]
