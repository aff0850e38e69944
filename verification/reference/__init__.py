"""What is right: the oracle, the cases, the conventions and the dtypes. NumPy only."""
