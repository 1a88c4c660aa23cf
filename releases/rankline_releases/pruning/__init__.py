"""Removes the releases and runs that nothing needs any more."""
