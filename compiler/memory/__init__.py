"""When each tensor is live, and where in memory it goes."""
