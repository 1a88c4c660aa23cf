"""The gateway's FastAPI app."""
