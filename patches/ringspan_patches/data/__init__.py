"""Reading users' files: texts and settings."""
