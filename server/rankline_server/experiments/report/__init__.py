"""Compares variants, from the impression log and the events that echo its request ids."""
