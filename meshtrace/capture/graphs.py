"""The text of the graphs of each region that the step runs."""

from collections import defaultdict

import msgspec

from meshtrace.capture.events import GraphCompiled, RegionEntered
from meshtrace.capture.graph_text import graph_text
from meshtrace.capture.sites import Region
from meshtrace.capture.stream import Observer, Stream
from meshtrace.ir import Graph


class Graphs(Observer):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._not_yet_run: dict[Region, list[Graph]] = defaultdict(list)
        self._numbers: dict[Region, int] = {}

    def on_graph(self, event: GraphCompiled) -> None:
        stream = self.stream
        text = graph_text(event.module, stream.groups)
        source = stream.sites.definition(event.region.code)
        graph = Graph(kind=event.kind, region=0, ranks=(stream.rank,), source=source, text=text)
        self._not_yet_run[event.region].append(graph)
        if event.region in self._numbers:  # Inductor compiles a backward when it first runs.
            self._keep(event.region)

    def on_region(self, event: RegionEntered) -> None:
        if event.call.region in self._not_yet_run:
            self._keep(event.call.region)

    def _keep(self, region: Region) -> None:
        graphs = self._not_yet_run.pop(region)
        number = self._numbers.setdefault(region, len(self._numbers))
        self.stream.notes.graphs += (msgspec.structs.replace(g, region=number) for g in graphs)
