"""Forms of transformers' modules that give the library's results and can be captured."""
