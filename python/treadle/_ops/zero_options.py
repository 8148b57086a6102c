"""To a struct, 0 means that an option is not given. Python has None for that, and refuses 0."""


def refuse_zeros(op: str, **options: float | None) -> None:
    for name, value in options.items():
        if value == 0:
            expected = "another number" if name == "scale" else "more than 0"
            raise ValueError(f"{op}: {name} is 0; expected {expected}, or None")
