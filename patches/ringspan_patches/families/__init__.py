"""One file for each model family that needs anything."""
