"""The function with which the other modules here register their wording."""

from functools import singledispatch

from meshtrace.ir.finding import Finding, Problem


@singledispatch
def word(problem: Problem) -> Finding:
    raise NotImplementedError(f"there are no words for {type(problem).__name__}")
