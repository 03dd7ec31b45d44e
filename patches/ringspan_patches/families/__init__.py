"""One file for each model family that needs anything. `model/family.py` imports them all, and each registers itself.

No other folder names a family. CONTRIBUTING.md says how to add one.
"""
