"""Moved to io/tables."""

from quadmix.io.tables.batches import *  # noqa: F403
