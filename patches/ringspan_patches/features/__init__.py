"""What only some models or batches need. Each feature plugs into the step in `model/`."""
