"""How ranks talk: the mesh, transports, differentiable collectives, and agreement on inputs and failures."""
