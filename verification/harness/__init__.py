"""What a claim or a statement is written with."""
