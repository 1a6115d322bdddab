"""Stand-ins for what a laptop lacks: peers, weights and GPUs. Nothing here watches or reports."""
