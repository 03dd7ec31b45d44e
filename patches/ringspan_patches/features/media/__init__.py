"""Models that take images, video or sound beside text."""
