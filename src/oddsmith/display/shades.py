"""The one scale by which every view shades a probability."""

from typing import NamedTuple

from oddsmith.base import portable_math


class Shade(NamedTuple):
    limit: float
    """It is for probabilities below this."""
    label: str
    colour: str | None = None
    ink: str | None = None
    dark_colour: str | None = None
    """On a dark page, under white."""

    @property
    def css(self) -> str:
        """For a page that may be light or dark."""
        if not self.colour:
            return ""
        return f"background:light-dark({self.colour},{self.dark_colour});color:light-dark({self.ink},#fff)"


# Each stands out more from the page than the last, so that the order shows with any colour vision.
SHADES = (
    Shade(float("inf"), "50% or more"),
    Shade(0.5, "under 50%", "#fff3d1", "#000000", "#352d1b"),
    Shade(0.1, "10%", "#ffdf9b", "#000000", "#4f3c16"),
    Shade(0.01, "1%", "#fdbd63", "#000000", "#6f4511"),
    Shade(1e-3, "0.1%", "#f79245", "#000000", "#914510"),
    Shade(1e-4, "0.01%", "#c94a1e", "#ffffff", "#b63f16"),
    Shade(1e-5, "0.001%", "#9c1f22", "#ffffff", "#d62f2f"),
    Shade(1e-6, "0.0001%", "#5c0b30", "#ffffff", "#e0199b"),
)


def shade_of(logprob: float) -> int:
    probability = portable_math.exp(logprob)
    return sum(probability < shade.limit for shade in SHADES[1:])
