"""The passes, one to a file. `texelc.compiler.pipeline` orders them."""
