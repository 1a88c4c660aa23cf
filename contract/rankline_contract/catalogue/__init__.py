"""Items, their attributes, and which of them a query may be shown."""
