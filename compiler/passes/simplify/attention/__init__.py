"""The passes that find attention in a graph, and spare it work."""
