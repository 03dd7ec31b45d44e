"""TRL's trainers. Most of what they need comes with Trainer."""
