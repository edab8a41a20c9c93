"""Reads a file into a checked graph, and tells its weights from its other tensors."""
