"""What a column's text means: ids, numbers, lists and times."""
