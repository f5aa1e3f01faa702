"""Errors from other people's code, cut to fit one line."""


def first_line(error: BaseException) -> str:
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message[:200]}"
