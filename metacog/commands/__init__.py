"""The commands of the command line, one module each, which `metacog.cli` finds with pkgutil.

A module defines `add_parser(commands)`, which adds its subparser and calls `set_defaults(execute=...)` with a function
of the parsed arguments. A command that also sets the default `overrides={}` receives there each `--key value` that is
not one of its options. Slow imports go inside functions, so that `--help` and `list` do not wait for torch.
"""
