"""The schedules for pools and depthwise convolutions, and for runs of layers in one kernel."""
