"""What users store: artifacts and profiles, their checks, and their migrations."""
