"""Computing once what several rows begin with, such as the prompt of a chosen and a rejected answer.

search     finds the forest of a batch, if it would save enough
sharing    decides whether this very call gives the same result on it
shard      a rank's part of the forest, and the way from there back to the rows
"""
