"""The passes that part the host's work from the device's."""
