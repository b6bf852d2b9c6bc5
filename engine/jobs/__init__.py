"""Background jobs: their records, the queue, the workers, and clearing up after them."""
