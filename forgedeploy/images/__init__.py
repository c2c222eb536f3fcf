"""This package decodes, resizes, tiles and renders images. No other package preprocesses pixels."""
