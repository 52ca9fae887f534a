"""What warm-up learns: step sizes, metrics, trajectory lengths, and its schedule."""
