"""The subcommands of `texelc`, one to a file. None imports the compiler or onnx until it must."""
