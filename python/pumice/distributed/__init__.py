"""Training on several processes. See docs/distributed.md."""

from pumice.distributed._checkpoints import latest_checkpoint, new_checkpoint

__all__ = ["latest_checkpoint", "new_checkpoint"]
