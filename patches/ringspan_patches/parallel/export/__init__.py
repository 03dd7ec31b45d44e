"""`save_pretrained` for a model on the mesh: the files that transformers would write for the plain model.

gathering   one whole tensor at a time comes to rank 0, in the dtype that `dtypes` chooses
shards      rank 0 converts it to its stored form, and writes it at its place in a safetensors file
folder      once all files are on disk, they replace those of the earlier export
saving      the method itself
"""
