"""Which language models of transformers train exactly, under which kinds of parallelism."""
