class Part:
    """A part of an agent. A recipe may name any subclass where a task takes one.

    The task supplies the keyword-only arguments of the part's base class, and the recipe's `init_args` the rest.
    """
