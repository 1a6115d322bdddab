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
        self._regions_run = 0

    def on_graph(self, event: GraphCompiled) -> None:
        stream = self.stream
        text = graph_text(event.module, stream.groups)
        source = stream.sites.definition(event.region.code)
        graph = Graph(kind=event.kind, region=0, ranks=(stream.rank,), source=source, text=text)
        self._not_yet_run[event.region].append(graph)

    def on_region(self, event: RegionEntered) -> None:
        if graphs := self._not_yet_run.pop(event.call.region, None):
            numbered = (msgspec.structs.replace(each, region=self._regions_run) for each in graphs)
            self.stream.notes.graphs += numbered
            self._regions_run += 1
