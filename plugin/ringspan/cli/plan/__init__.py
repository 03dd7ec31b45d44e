"""`ringspan plan`: it reads a model's config and the arguments, asks `ringspan.planner`, and writes the answer."""
