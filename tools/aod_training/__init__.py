"""Training the AOD-Net weights that ship with the enhancers."""
