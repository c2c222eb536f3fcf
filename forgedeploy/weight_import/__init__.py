"""Import of weights that were trained with other code."""
