"""The ways to compute `piper.ops.attention`. Each has a `forward` and a `backward`."""
