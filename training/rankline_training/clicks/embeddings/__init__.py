"""A click model's tables, static or dynamic, as the trainer drives them."""
