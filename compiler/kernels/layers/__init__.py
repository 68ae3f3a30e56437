"""The schedule that computes a run of layers in one kernel, tile by tile."""
