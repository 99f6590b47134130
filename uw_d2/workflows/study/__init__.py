"""Studies: train config variants with several seeds, and test differences for significance."""
