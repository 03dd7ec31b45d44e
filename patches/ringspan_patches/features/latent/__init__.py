"""Multi-head latent attention (MLA): the ring sends the latent in place of K and V."""
