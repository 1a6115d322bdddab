"""Whether a restart is at another place in its data, although random numbers change each batch."""

from collections.abc import Mapping, Sequence

from meshtrace.loop_checks.data.batches import Fetch, Pairs, by_loader, have_the_same_samples
from meshtrace.loop_checks.resume.facts import StepFacts
from meshtrace.loop_checks.resume.problems import Fault

#: How many steps off a restart is sought. A queue of prefetched batches may be as long.
MAX_SHIFT = 16
#: The labels of fewer samples than this match those of some other step by chance.
_MANY_SAMPLES = 12


def wrong_place(
    pairs: Sequence[tuple[StepFacts, StepFacts]],
    steps: Mapping[int, StepFacts],
    start: int,
    streams: frozenset[int],
) -> Fault | None:
    """``steps`` are those of the run that went on, and ``pairs`` begin at its step ``start``."""
    if any(old.batch == new.batch for old, new in pairs):
        return None
    for key, own in by_loader([(old.fetched, new.fetched) for old, new in pairs]).items():
        wanted = own[0][0]
        if wanted.samples is None and key not in streams:
            continue
        history = {
            number: each.fetched[key] for number, each in steps.items() if key in each.fetched
        }
        # A new epoch's order may be a matter of random state, but not a place within an epoch.
        shift = MAX_SHIFT if wanted.size * len(own) >= _MANY_SAMPLES else 1
        others = (1, start - wanted.place, *range(start - shift, start + shift + 1))
        repeated = [each for each in others if _repeats(own, history, each)]
        is_mid_epoch = wanted.place and not any(each.is_drawn for pair in own for each in pair)
        is_elsewhere = is_mid_epoch and any(history[e].place != wanted.place for e in repeated)
        if is_elsewhere or all(a.is_by_rule and a.samples != b.samples for a, b in own):
            return "starts over" if 1 in repeated else "batch"
    return None


def differ_only_by_workers(pairs: Sequence[tuple[StepFacts, StepFacts]]) -> bool:
    loaders = by_loader([(old.fetched, new.fetched) for old, new in pairs]).values()
    has_workers = any(each[0][0].has_workers for each in loaders)
    return has_workers and all(map(have_the_same_samples, loaders))


def is_only_reordered(old: StepFacts, new: StepFacts) -> bool:
    """Return whether each loader is as far into its epoch as it should be, at other samples."""
    steps = [own[0] for own in by_loader([(old.fetched, new.fetched)]).values()]
    are_in_place = all(a.place == b.place for a, b in steps)
    return are_in_place and any(a.samples != b.samples for a, b in steps)


def _repeats(own: Pairs, history: Mapping[int, Fetch], first: int) -> bool:
    """Return whether the restart gets the samples of the steps from ``first`` on, and not its own.

    A stream has no indices, so it takes a tensor that is not augmented otherwise, such as labels.
    """
    if not all(first + number in history for number in range(len(own))):
        return False
    steps = ((*pair, history[number]) for number, pair in enumerate(own, first))
    signs = zip(*(zip(*map(_signs, each), strict=False) for each in steps), strict=False)
    return any(
        all(got == other and got is not None for _, got, other in each)
        and any(wanted != got for wanted, got, _ in each)
        for each in signs
    )


def _signs(fetch: Fetch) -> Sequence[int | None]:
    return fetch.parts if fetch.samples is None else [fetch.samples]
