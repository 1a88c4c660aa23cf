"""Where tensor models run, how calls are batched, and what is shed under load."""
