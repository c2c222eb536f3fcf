"""The lowering of each network, one per module, and of the layers that they share."""
