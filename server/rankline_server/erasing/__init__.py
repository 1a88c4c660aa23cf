"""Removes erased users from the runs, dumps and logs that lie outside a repository."""
