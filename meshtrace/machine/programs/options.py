"""Reading the options of a program that takes another command after them."""

from collections.abc import Collection, Sequence


def split_options(
    words: Sequence[str], switches: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the options by their names without dashes, and the command that follows them.

    As for getopt, every option takes a value unless it is among the ``switches``.
    """
    options, rest = {}, list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if word.startswith("--"):
            name, is_joined, value = word[2:].partition("=")
        else:
            letters = word[1:]
            while len(letters) > 1 and letters[0] in switches:
                options[letters[0]], letters = "", letters[1:]
            name, is_joined, value = letters[:1], letters[1:], letters[1:].removeprefix("=")
        takes_the_next = not is_joined and name not in switches and rest
        options[name] = rest.pop(0) if takes_the_next else value
    return options, rest
