"""The subcommands of `texelc`, and what they share. None imports the compiler or onnx until it must."""
