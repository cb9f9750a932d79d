"""The errors that users are meant to see."""

from quadmix.base.messages import without_secrets


class QuadmixError(Exception):
    """A fault in the input or the set-up. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


class DiskFull(QuadmixError, OSError):
    """A file could not be written for lack of space."""
