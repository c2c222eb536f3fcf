"""Structured pruning that makes a trained network smaller and faster."""
