"""The call at which each rank stands: its first that has not finished.

A dump does not always say so. On gloo a call that timed out looks finished. ProcessGroupNCCL2
lists the transfers of a batch as finished at once, and the batch itself not at all. The peers'
dumps then tell: a call cannot have finished if another rank has not got to it.
"""

import bisect
from collections.abc import Iterator, Mapping

from meshtrace.records.flight.groups import Group
from meshtrace.records.flight.links import Links
from meshtrace.records.flight.summaries import Call, Link, Summary


def find_standing(
    summaries: Mapping[int, Summary],
    groups: Mapping[str, Group],
    links: Links,
    trusted: Mapping[int, int],
) -> dict[int, Call]:
    """Return the calls by rank.

    ``trusted`` has, for some ranks, the place up to which their transfers are taken as finished.
    """
    least = {name: min(each.issued.values(), default=0) for name, each in groups.items()}
    standing: dict[int, Call] = {}
    for rank, summary in summaries.items():
        calls = list(summary.unfinished)
        if summary.is_gloo:
            calls += _timed_out(summary, least)
        if summary.is_gloo or summary.is_nccl2:
            calls += _unanswered(rank, summaries, links)
        if calls:
            standing[rank] = min(calls, key=lambda each: each.place)
    moved = dict.fromkeys(rank for rank in standing if summaries[rank].is_nccl2)
    while moved:
        peer, _ = moved.popitem()
        for rank, call in _held_up_by(peer, standing, summaries, links, trusted):
            if rank not in standing or call.place < standing[rank].place:
                standing[rank], moved[rank] = call, None
    return dict(sorted(standing.items()))


def _timed_out(summary: Summary, least: Mapping[str, int]) -> Iterator[Call]:
    """Yield each group's first collective that a member has not issued."""
    for name, history in summary.histories.items():
        index = bisect.bisect(history.numbers, least[name])
        if index < len(history.numbers):
            yield Call(history.places[index], name, None, history.numbers[index])


def _unanswered(rank: int, summaries: Mapping[int, Summary], links: Links) -> Iterator[Call]:
    """Yield each link's first transfer whose other end is in no dump."""
    summary = summaries[rank]
    for link in summary.transfers:
        if (other := links.other_end(rank, link)) is None:
            continue
        if other.offset is not None:
            index = len(other.places) - other.offset
            is_exact = not summary.dropped and not summaries[other.rank].dropped
            yield from _transfer(summary, link, index, after=-1 if is_exact else summary.reached)
        elif summary.is_nccl2 and other.rank not in summaries:
            yield from _presumed(summary, link, 0)


def _held_up_by(
    peer: int,
    standing: Mapping[int, Call],
    summaries: Mapping[int, Summary],
    links: Links,
    trusted: Mapping[int, int],
) -> Iterator[tuple[int, Call]]:
    """Yield the ranks' transfers whose other end is queued behind the call that a peer is at."""
    for link, places in summaries[peer].transfers.items():
        other = links.other_end(peer, link)
        if other is None or not other.places:
            continue
        if other.offset is not None:
            index = bisect.bisect(places, standing[peer].place) + other.offset
        elif other.rank not in standing:
            index = len(other.places) - 1
        else:
            continue
        calls = _presumed(summaries[other.rank], other.link, index, trusted.get(other.rank, -1))
        yield from ((other.rank, call) for call in calls)


def _presumed(summary: Summary, link: Link, index: int, trusted: int = -1) -> Iterator[Call]:
    calls = _transfer(summary, link, index, after=max(summary.reached, trusted))
    return (call._replace(is_presumed=True) for call in calls)


def _transfer(summary: Summary, link: Link, index: int, *, after: int) -> Iterator[Call]:
    """Yield a link's first transfer from ``index`` on that lies ``after`` a place, if any does."""
    places = summary.transfers[link]
    if (index := max(index, bisect.bisect(places, after))) < len(places):
        yield Call(places[index], link.group, link.kind, 0, link.peer)
