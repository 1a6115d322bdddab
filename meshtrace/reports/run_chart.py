"""A job's whole run on one time line: its set-up, its steps, what it meets, and its ending."""

from meshtrace.ir import Trace
from meshtrace.ir.cost import format_bytes
from meshtrace.ir.estimates import fullest
from meshtrace.ir.words import plural
from meshtrace.reports.charts import WIDTH, Bar, Chart, Label

_COLOURS = {
    "set-up": "#777777",
    "traced steps": "#3b76d9",
    "followed steps": "#9dbaec",
    "ending": "#8a6a4f",
    "evaluation": "#1fa187",
    "save": "#9b59d0",
    "hang": "#c0262d",
    "peak of memory": "#e0662b",
}
_LEFT, _END, _TRACED = 90, 110, 240
_TOP, _LANE, _MEMORY = 6, 26, 84


class _Axis:
    """The traced steps get a part of their own, or a thousand later ones would hide them."""

    def __init__(self, traced: int, last: int) -> None:
        self.traced, self.last = traced, max(last, traced)
        self.start, self.end = _LEFT + _END, WIDTH - _END
        self.knee = self.start + _TRACED if last > traced else self.end

    def x(self, step: int | None) -> float:
        """Return where a step ends. None stands for the middle of the ending."""
        if step is None or step > self.last:
            return self.end + _END / 2
        if step <= self.traced:
            return self.start + (self.knee - self.start) * step / self.traced
        return self.knee + (self.end - self.knee) * (step - self.traced) / (self.last - self.traced)


def run_chart(trace: Trace) -> Chart | None:
    schedule = max(trace.schedules, key=lambda each: each.steps or 0, default=None)
    if schedule is None or not schedule.steps:
        return None
    axis = _Axis(schedule.steps, trace.reached.step if trace.reached else 0)
    has_peaks = bool(trace.estimate and trace.estimate.ranks[0].peaks)
    chart = Chart(_LEFT, _TOP + 3 * _LANE + 14 + (_MEMORY + 10) * has_peaks, {})
    used: dict[str, str] = {}

    def bar(
        kind: str, x: float, end: float, tip: str, y: float = _TOP, height: float = _LANE
    ) -> None:
        used[kind] = _COLOURS[kind]
        chart.bars.append(Bar(x, y, max(end - x - 1, 3), height, used[kind], tip))

    def calls_in(step: int) -> str:
        return plural(len(schedule.of_step(step)), "collective")

    below = _TOP + _LANE + 14
    bar("set-up", _LEFT, axis.start, f"set-up: {calls_in(0)}")
    chart.labels += (Label(0, _TOP + 17, "run"), Label(_LEFT, below, "set-up"))
    for step in range(1, min(axis.traced, _TRACED // 4) + 1):
        bar("traced steps", axis.x(step - 1), axis.x(step), f"step {step}: {calls_in(step)}")
    chart.labels += (
        Label(axis.start, below, "step 1"),
        Label(axis.end - 4, below, f"step {axis.last:,}", "end"),
    )
    if axis.last > axis.traced:
        bar("followed steps", axis.knee, axis.end, f"steps {axis.traced + 1} to {axis.last:,}")
        chart.labels.append(Label(axis.knee, below, f"step {axis.traced + 1}"))
    has_ended = bool(trace.reached and trace.reached.ended)
    if has_ended:
        bar("ending", axis.end, WIDTH, "the script's ending")
    chart.labels.append(Label(WIDTH, below, "ending" if has_ended else "ending not run", "end"))

    marks: list[tuple[str, int | None, str]] = [(e.what, e.step, str(e)) for e in trace.met]
    hangs = (next((s.call for s in each.stuck if s.call), None) for each in trace.findings)
    marks += (("hang", each.step, f"hang in step {each.step:,}") for each in hangs if each)
    if marks:
        chart.labels.append(Label(0, below + 24, "events"))
    for what, when, words in marks:
        x, y = axis.x(when), below + 8 + 16 * (what != "evaluation")
        bar(what, x - 3, x + 4, words, y, 13)
        is_crowded = any(other == what and 0 < axis.x(at) - x < 140 for other, at, _ in marks)
        if not is_crowded:
            chart.labels.append(Label(x - 7, y + 11, words, "end"))

    if trace.estimate and has_peaks:
        kind = fullest(trace.estimate.ranks)
        floor, most = chart.height - 2, max(kind.peak_bytes, 1)
        chart.labels.append(Label(0, floor - 2, "memory"))
        for peak in (
            each for each in kind.peaks if each.phase != "between steps" or each == kind.peak
        ):
            is_early = peak.phase in ("set-up", "load")
            x = _LEFT + (20 if peak.phase == "set-up" else 80) if is_early else axis.x(peak.step)
            x -= 60 * (peak.phase == "evaluation")
            height, size = (_MEMORY - 20) * peak.bytes / most + 1, format_bytes(peak.bytes)
            tip = f"{size} {peak.when}\n{peak.source or ''}"
            bar("peak of memory", x - 14, x + 14, tip, floor - height, height)
            chart.labels.append(Label(x, floor - height - 4, size, "middle"))
    chart.key = used
    return chart
