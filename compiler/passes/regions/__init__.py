"""Groups dispatches into regions."""
