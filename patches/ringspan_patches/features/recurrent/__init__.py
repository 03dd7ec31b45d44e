"""Layers that mix tokens outside attention, such as recurrences and convolutions.

layers.py        finds such a layer, and puts the functions of recurrences.py in the place of its kernels
recurrences.py   one stand-in for each kernel; rules.py has the mathematics of those whose state can be passed on
scan.py          chooses among the three ways across ranks:
  halo.py          a convolution fetches the few tokens before each segment
  relay.py         a recurrence passes its state from segment to segment, and chain.py works out all states at once
  trade.py         or the ranks trade tokens for heads around it
"""
