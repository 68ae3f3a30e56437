"""The schedules for matrix products and convolutions."""
