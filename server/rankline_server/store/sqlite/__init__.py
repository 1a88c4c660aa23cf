"""The default store, in one file."""
