"""Training on several processes. See docs/distributed.md."""

__all__: list[str] = []
