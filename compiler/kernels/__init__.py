"""The kernel builder, tensor views and schedules."""
