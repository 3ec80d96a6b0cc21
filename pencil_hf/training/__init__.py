"""From a traced algorithm to batches for `Trainer`."""
