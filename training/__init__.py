"""ReLIQS in PyTorch, and how it is fitted."""
