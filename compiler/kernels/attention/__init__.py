"""The schedules for attention."""
