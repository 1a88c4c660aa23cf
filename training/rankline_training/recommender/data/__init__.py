"""From events and attributes to arrays and their split."""
