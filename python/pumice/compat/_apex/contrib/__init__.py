"""Of apex.contrib, only layer_norm is here."""
