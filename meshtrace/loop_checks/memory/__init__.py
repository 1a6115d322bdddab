"""``memory-grows``: tensors that pile up from step to step."""
