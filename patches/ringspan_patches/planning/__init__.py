"""The parts of `ringspan plan`."""
