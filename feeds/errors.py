"""The base class of every exception that ctxlens defines."""


class CtxlensError(Exception):
    """An expected failure. Its message is for the user, and never quotes a conversation."""
