"""The readers and writers of optimizer checkpoints. docs/checkpoints.md gives the formats."""
