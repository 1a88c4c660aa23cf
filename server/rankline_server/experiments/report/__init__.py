"""Compares variants, from the shown log and the events that echo its request ids."""
