"""A run's folder and record, for both kinds of model."""
