"""The fused engine: forward pass, loss and backward pass on one tile of rows at a time."""
