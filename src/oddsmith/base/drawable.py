class Drawable:
    """A result that a notebook can draw."""

    def _repr_html_(self) -> str:
        # The one import that points up: a notebook asks the object itself, and only then is the view needed.
        from oddsmith.display.notebook import draw

        return draw(self)
