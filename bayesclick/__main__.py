"""`python -m bayesclick`, which is also what `torchrun -m bayesclick` starts."""

from bayesclick.cli import main

if __name__ == "__main__":
    main(prog_name="bayesclick")
