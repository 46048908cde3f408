"""Puts counts into sentences."""


def counted(count: float, noun: str) -> str:
    """Return "1 image" or "2,500 images". The noun is singular, and forms its plural with an s."""
    return f"{count:,.0f} {noun}" + "s" * (round(count) != 1)
