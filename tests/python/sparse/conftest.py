from sparse.devices import default_device  # noqa: F401
