"""`pumice train`. Only `arguments` may be imported without the onnx package."""
