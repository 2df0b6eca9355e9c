"""Language models and their saved format. Only the neural modules import torch."""
