"""The warning ``other-mesh``: a mesh of the model's own gives an axis's name to other ranks."""

from meshtrace.capture.events import CallStarted
from meshtrace.capture.stream import Observer


class OtherMeshes(Observer):
    def on_call(self, event: CallStarted) -> None:
        span, disputed = self.stream.groups.span(event.group), self.stream.notes.disputed_axes
        if span.own_axis is not None and span.own_axis not in disputed:
            disputed.append(span.own_axis)
            self.stream.report(
                "other-mesh",
                f"the model has a mesh of its own, whose axis {span.own_axis!r} spans other ranks "
                "than the program's\n  Its collectives are listed by their ranks. Use the mesh "
                "that the builder is given, or give both meshes the same axes in the same order.",
            )
