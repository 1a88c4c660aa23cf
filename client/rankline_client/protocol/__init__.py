"""The gateway's requests and replies, apart from how they travel."""
