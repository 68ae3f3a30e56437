"""Makes the data of `harness.c`, a program that checks, times and tunes an exported model on a board."""
