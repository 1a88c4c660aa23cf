"""A repository in an object store, and the local copies of it."""
