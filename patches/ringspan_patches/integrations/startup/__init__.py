"""The folder that `children.py` puts on PYTHONPATH. Any other module here would hide the user's own of that name."""
