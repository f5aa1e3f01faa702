"""From a PyTorch program to kernel source: the importer, the passes and the emitters."""
