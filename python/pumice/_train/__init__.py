"""`pumice train`. Only `_arguments` may be imported without the onnx package."""
