"""The releases that a worker has loaded."""
