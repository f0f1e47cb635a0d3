"""What a search leaves: its summary, its page and the winner's files."""
