import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # as for the console script: the working directory must not shadow the libraries below

    from .cli import main

    sys.exit(main())
