"""Click models, without their tables."""
