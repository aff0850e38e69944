"""Plain records, and what follows from them: verdicts, findings, merges and files."""
