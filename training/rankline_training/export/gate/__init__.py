"""The promotion gate, which decides whether a new release goes live."""
