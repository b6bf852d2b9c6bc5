"""Plans, and the one executor that runs them."""
