"""Generated training data: ConSinGAN, copy-paste and synthetic seabed images."""
