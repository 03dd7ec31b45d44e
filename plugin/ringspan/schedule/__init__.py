"""Who holds, sends and computes what, as integers on the host. Read layout, mask, tiles and then plan."""
