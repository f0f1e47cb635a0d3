"""`piper-run` as a module, for `torchrun -m piper.run`."""

from piper.cli.entry import run

if __name__ == "__main__":
    run()
