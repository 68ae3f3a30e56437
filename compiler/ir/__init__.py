"""The conventions of a texelc module, and the helpers with which passes read and rewrite it."""
