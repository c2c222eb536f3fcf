"""This package computes accuracy metrics, calibrates the decision threshold and renders evaluation reports."""
