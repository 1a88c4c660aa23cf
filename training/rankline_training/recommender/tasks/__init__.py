"""What the trainer is given for each stage: batches and a loss."""
