"""One rank in one world. This is the only place where watching and standing in are joined."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from torch.distributed.device_mesh import DeviceMesh

from meshtrace._torch.echoes import without_echoes
from meshtrace._torch.job_groups import JobGroups
from meshtrace._torch.patching import together
from meshtrace._torch.version import format_version, torch_version
from meshtrace.capture.capturing import Capture
from meshtrace.capture.observers.provenance import Provenance
from meshtrace.capture.stream import Stream
from meshtrace.ir.journal import Journal
from meshtrace.ir.lineage import Lineage
from meshtrace.simulation.peers import Meeting, fake_peers, gloo_peers
from meshtrace.worker.compiler import Compiler
from meshtrace.worker.performing import Process
from meshtrace.worker.tasks import RankTrace, Seat
from meshtrace.worker.workloads import TraceBackend
from meshtrace.worker.worlds import World


@contextmanager
def seated(seat: Seat, process: Process) -> Iterator[DeviceMesh]:
    """Join the rank's peers, and give the mesh of them all."""
    if seat.timeout is None:
        peers = fake_peers(seat.mesh, seat.rank)
    else:
        assert process.store_socket is not None
        process.say("meeting its peers", waits_for_peers=True)
        peers = gloo_peers(seat.mesh, seat.rank, Meeting(process.store_socket, seat.timeout))
    with peers as mesh, without_echoes():
        process.say("starting")
        yield mesh


class Session:
    """``building`` and ``step`` go inside ``entered``, in this order."""

    def __init__(
        self,
        world: World,
        mesh: DeviceMesh | JobGroups,
        journal: Journal,
        *,
        source: str | None = None,
        backend: TraceBackend | None = None,
        say: Callable[[str], None] = lambda activity: None,
    ) -> None:
        """``source`` is the line to blame where no frame of the user's is running."""
        self.world, self.say = world, say
        self.stream = Stream(
            mesh,
            journal,
            source,
            has_weights=world.has_weights,
            has_real_peers=world.has_real_peers,
            fake_backend=world.fake_backend,
        )
        self.compiler = Compiler(self.stream, world.prune, backend, say=say)
        self.capture = Capture(self.stream, world.observers)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Capture comes first, so that in a new thread its mode lies on top of the stand-ins'.
            stack.enter_context(self.capture.installed(threads=self.world.follows_threads))
            for stand_in in self.world.stand_ins:
                stack.enter_context(stand_in())
            if self.world.replaces_compiler:
                stack.enter_context(self.compiler.installed())
            yield

    def building(self) -> AbstractContextManager[None]:
        self.say("building")
        return together(self.capture.building(), *(each() for each in self.world.while_building))

    def step(self) -> AbstractContextManager[None]:
        return together(*(each() for each in self.world.while_stepping), self.capture.step())

    def lineage(self, also: Iterable[int] = ()) -> Lineage:
        return self.capture.observer(Provenance).lineage(also)

    def rank_trace(self) -> RankTrace:
        notes = self.stream.notes
        return RankTrace(
            torch=format_version(torch_version()),
            backend=self.compiler.backend if self.world.replaces_compiler else None,
            collectives=tuple(notes.journal.collectives),
            graphs=tuple(notes.graphs),
            findings=tuple(notes.journal.findings),
            modules=self.stream.sites.modules,
            disputed_axes=tuple(notes.disputed_axes),
            rank_read=notes.rank_read,
            axes_read=tuple(dict.fromkeys(notes.axes_read)),
            other_ranks=tuple(dict.fromkeys(notes.other_ranks)),
            groups_made=tuple(notes.groups_made),
        )
