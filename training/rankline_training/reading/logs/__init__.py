"""A log's roles, its remembered options, and its rows as events."""
