"""How much of a log is worked on at once, in events."""

LARGE_LOG = 4_000_000
"""A smaller log is copied and handled whole."""
SHARD = 2_000_000
SAMPLE = 500_000
"""Enough to measure a log by, or to test on."""
RECOUNTED = 1_000_000
"""In a larger log, new events update only the item-to-item counts that they change most."""
