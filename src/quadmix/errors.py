"""The errors that users are meant to see."""


class QuadmixError(Exception):
    """A fault in the input or the set-up. The message names the cause and the remedy."""


class DiskFull(QuadmixError, OSError):
    """A file could not be written for lack of space."""
