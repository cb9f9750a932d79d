"""Moved to io/tables."""

from quadmix.io.tables.files import *  # noqa: F403
