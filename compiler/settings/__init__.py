"""What a compilation is told: its options, the built-in targets, and the source of a user's kernels."""
