"""Removes erased users from a repository, and from the runs, dumps and logs outside it."""
