"""What all schedules build on: the kernel under construction, and cooperation within a work-group."""
