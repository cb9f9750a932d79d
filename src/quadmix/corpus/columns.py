"""Moved to io/tables."""

from quadmix.io.tables.columns import *  # noqa: F403
