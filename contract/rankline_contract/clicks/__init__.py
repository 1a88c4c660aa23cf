"""A click model's rows, from raw values to probabilities."""
