"""`parallelize` and `pipeline`: a model's weights and layers, spread over the mesh."""
