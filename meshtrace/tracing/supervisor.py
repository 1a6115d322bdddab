"""The one loop that starts ranks, serves them and waits for them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from meshtrace.errors import UsageError
from meshtrace.ir import Trace
from meshtrace.ir.finding import Problem
from meshtrace.tracing.choosing.chooser import Chooser, RankChoice
from meshtrace.tracing.plans import Plan
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.processes.loaders import Loader, cores
from meshtrace.tracing.processes.ranks import poll
from meshtrace.tracing.results import Run
from meshtrace.tracing.teams.gloo import GlooTeam
from meshtrace.tracing.teams.simulated import AtHold, SimulatedTeam
from meshtrace.tracing.teams.team import Team

#: By the kind of peers. On gloo, Inductor with a cold cache can take much of it.
DEFAULT_TIMEOUTS = {"simulated": 900.0, "gloo": 300.0}


@dataclass(frozen=True)
class Supervisor:
    progress: Progress
    timeout: float | None = None
    ranks: RankChoice = "auto"
    #: Finds ranks that disagree in a trace that is still growing, so that gloo need not hang.
    find_disagreements: Callable[[Trace], Sequence[Problem]] = lambda trace: ()
    #: Gets the job's files and ranks while those are held, and the reason. It gives the last step.
    at_hold: AtHold = lambda *_: None
    #: Gets the run of the traced steps and what the ranks do next, if that takes a while.
    preview: Callable[[Run, str], None] = lambda run, doing: None

    def run(self, loader: Loader, plan: Plan) -> Run:
        (run,) = self.run_all([(loader, plan)])
        if isinstance(run, UsageError):
            raise run
        return run

    def run_all(self, plans: Sequence[tuple[Loader, Plan]]) -> Iterator[Run | UsageError]:
        """Yield each plan's run or error, in order. Ranks of later plans fill idle cores."""
        teams = deque(self._team(loader, plan) for loader, plan in plans)
        try:
            while teams:
                self._serve(teams)
                while teams and teams[0].is_done:
                    yield teams.popleft().outcome()
        finally:
            for team in teams:
                team.close()

    def _team(self, loader: Loader, plan: Plan) -> Team:
        timeout = self.timeout or DEFAULT_TIMEOUTS[plan.machine.peers]
        if plan.machine.peers == "gloo":
            return GlooTeam(loader, plan, timeout, self.find_disagreements)
        chooser = Chooser(plan, self.ranks)
        return SimulatedTeam(
            loader,
            plan,
            timeout,
            chooser,
            is_sound=self._is_sound,
            at_hold=self.at_hold,
            preview=self.preview,
        )

    def _is_sound(self, run: Run) -> bool:
        return not (run.trace.errors or self.find_disagreements(run.trace))

    def _serve(self, teams: Sequence[Team]) -> None:
        idle = cores() - sum(team.busy for team in teams)
        for team in teams:
            idle -= team.start(idle, is_first=team is teams[0])
        poll(rank for team in teams for rank in team.running.values())
        for team in teams:
            team.update()
        if team_at_work := next((team for team in teams if team.running), None):
            self.progress(team_at_work.status())
