"""The two ways a command ends badly, each with a message meant for the user."""

import difflib
from collections.abc import Iterable


class Refusal(ValueError):
    """Bad input, found before anything started. The message names the key or file, the cause and the remedy."""


class RunFailure(RuntimeError):
    """A run that had started cannot go on. The message names the cause and the remedy."""


def nearest(word: str, choices: Iterable[str], count: int = 1) -> list[str]:
    """The choices most like `word`, best first."""
    return difflib.get_close_matches(word, list(choices), n=count, cutoff=0)
