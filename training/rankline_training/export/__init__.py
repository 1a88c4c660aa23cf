"""From a run to a numbered release in a Triton model repository."""
