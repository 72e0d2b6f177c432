"""Training one stage on several workers. All calls to `torch.distributed` are in this package."""
