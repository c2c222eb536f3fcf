"""Each module in this package implements one command."""
