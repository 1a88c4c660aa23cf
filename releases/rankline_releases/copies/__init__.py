"""The files outside a repository that hold its users' data."""
