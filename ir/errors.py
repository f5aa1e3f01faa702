"""The errors that a user can cause."""


class StepwellError(Exception):
    """A fault in a program, its inputs or the options, with the source line where there is one."""

    def __init__(self, message: str, source: str | None = None) -> None:
        super().__init__(f"{source}: {message}" if source else message)
        self.source = source


class LayoutError(StepwellError):
    """The inputs lie in memory in a way that the compiled code cannot serve, though eager PyTorch can."""
