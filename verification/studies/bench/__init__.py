"""Speed and memory beside torch's layer. Outside the verdict."""
