"""This package measures latency, detects regressions and plots the results."""
