"""Running a transformers model on a ring. `parallelize.attach` shows how the parts fit."""
