"""An adapter for each runtime other than torch.distributed."""
