"""Meta-architectures: the models that `MODEL.META_ARCHITECTURE` names."""
