"""Rewrites of convolutions and their neighbours."""
