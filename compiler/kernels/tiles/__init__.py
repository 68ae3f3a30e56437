"""Matrices that the work-items of a GPU hold together, and the units that multiply them. Schedules build on these."""
