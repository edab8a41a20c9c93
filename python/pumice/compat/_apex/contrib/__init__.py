"""Of apex.contrib, only clip_grad, layer_norm and xentropy are here."""
