"""Our time beside the peers': `python -m benchmarks`."""
