"""Where a compressed model loses accuracy, and the cheapest recipe that keeps it."""
