"""`python -m hopkern` is the `hopkern` command."""

from hopkern._cli import main

if __name__ == "__main__":
    main()
