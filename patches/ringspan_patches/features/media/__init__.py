"""Models that take images, video or audio beside text."""
