"""Moved to io/tables."""

from quadmix.io.tables.schemas import *  # noqa: F403
