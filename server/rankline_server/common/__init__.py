"""What the supervisor and its workers share."""
