"""ConSinGAN (Hinz et al., 2021): a generative model that is trained on a single image."""
