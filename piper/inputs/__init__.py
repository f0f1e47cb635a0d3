"""What users hand us: text files, Python files, and where each key was given."""
