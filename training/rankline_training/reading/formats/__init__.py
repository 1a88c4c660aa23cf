"""From files and DataFrames to batches of text columns, and back."""
