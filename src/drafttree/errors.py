"""The one error that users see."""


class DrafttreeError(Exception):
    """Something that the user can put right. The message names the value and the remedy."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
