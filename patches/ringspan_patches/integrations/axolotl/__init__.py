"""What `ringspan.axolotl.RingspanPlugin` does: it checks the settings, and makes axolotl count a ring once."""
