"""What a compilation is told: its options, and the built-in targets."""
