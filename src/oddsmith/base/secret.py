from oddsmith.base.checks import require


class Secret:
    """A token or a key. It pickles whole, so workers get it, but whatever prints it or writes it down gets stars.

    It is no dataclass, since serialisers open those.
    """

    def __init__(self, revealed: str) -> None:
        self.revealed = revealed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and other.revealed == self.revealed

    def __hash__(self) -> int:
        return hash(self.revealed)

    def __repr__(self) -> str:
        return "***"


def as_secret(name: str, value: object) -> Secret:
    """Unlike the other checks, this never quotes the value."""
    if isinstance(value, Secret):
        return value
    is_valid = isinstance(value, str) and value and value.isprintable()
    require(is_valid, name, f"{name} must be a string that is not empty, with no line break or control character.")
    return Secret(str(value))
