"""Reports where a rank's code comes from, for the rules that name a file."""

from meshtrace.graph_checks.budgets.code_places import CodePlaces
from meshtrace.tracing.rank import RankObserver


class CodeFinder(RankObserver):
    def report(self) -> CodePlaces:
        return CodePlaces.of_this_process()
