"""Advice that reads otherwise for a program than for a job."""

_REMEDIES = {
    "{real tensors}": (
        'set tensors="real" on the program',
        "trace a small size of the job with --real",
    ),
    "{a GPU}": ('set device="cuda" on the program', "trace the job without --device cpu"),
    "{no replicas}": (
        "give the data-parallel axis the size 1 with --mesh",
        "run it with one replica",
    ),
    "{or whole}": (', or use compile="whole"', ""),
    "{own backward}": (
        "If the step runs its own backward, set backward=False on the program.",
        "Detach what is kept from one step to the next.",
    ),
    "{where GPUs are}": (
        'Only a rank with device="cuda" has GPUs, and not the top level of its file.',
        'The job has no GPUs under --device cpu or device="cpu".',
    ),
}


def fitted(advice: str, *, is_job: bool) -> str:
    """
    >>> fitted("To see it, {real tensors}.", is_job=True)
    'To see it, trace a small size of the job with --real.'
    """
    for mark, words in _REMEDIES.items():
        advice = advice.replace(mark, words[is_job])
    return advice
