"""Config keys, config files, and the validation of their values."""
