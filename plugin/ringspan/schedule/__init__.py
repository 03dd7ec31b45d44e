"""Who holds, sends and computes what, as integers on the host. Nothing here talks to another rank.

Read the modules in this order:

    sub_rings   groups of neighbouring ranks, and the order in which ranks meet
    placement   which sub-ring shares each document
    layout      which rank holds each token
    mask        which keys each query sees
    forest      the layout and the mask of documents that share prefixes
    tiles       the pieces of the attention matrix that a kernel can compute
    stairs      a few tall tiles in place of many flat ones
    plan        what one rank receives, computes and sends in each ring step
    pacing      ring steps halved or joined, so that transfers hide behind the kernels

A caller's own mask becomes a `Mask` by way of these:

    traced      a mask_mod or score_mod, recorded as torch operations
    bounds      interval arithmetic on such a record
    regions     tables of rectangles and bands, and the `Mask` that they add up to
    classify    which regions are empty, regular or irregular
    blocks      the full and partial blocks of a tensor or a BlockMask
    any_mask    a mask in any of its forms, by way of the two above
    balance     a layout for the mask's real area

A *row* is one sequence of the batch, which may be packed with several documents.
"""
