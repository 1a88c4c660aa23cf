"""Arrays, files and strings, and what a raw value means."""
