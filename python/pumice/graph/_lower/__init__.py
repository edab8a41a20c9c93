"""Turns a graph into a torch.fx module: folds constants, fuses patterns and places nodes."""
