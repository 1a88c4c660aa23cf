"""A/B tests: assignment, the impression log and the report."""
