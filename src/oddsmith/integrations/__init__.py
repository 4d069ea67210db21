"""Other projects' interfaces, on this engine."""
