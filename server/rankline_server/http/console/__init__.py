"""The console: a page at `/` that shows what is served, and the routes that only it calls."""
