"""Split each batch between worker processes that form one torch.distributed group."""
