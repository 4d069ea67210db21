"""How many pages of the cache a sequence takes."""

from dataclasses import dataclass

from oddsmith.base.arithmetic import ceil_div


@dataclass(frozen=True)
class Footprint:
    """A block of positions takes one page for as long as its sequence lives. Some models need more beside that."""

    block_size: int
    token_budget: int
    """The most tokens in one step."""
    window: int = 0
    """How many positions the sliding layers see, if they have pages of their own."""
    window_pages: int = 0
    """What a block takes in those layers, until it falls behind the window."""
    state_pages: int = 0
    """What a recurrent state takes."""

    def blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_size)

    def first_window_block(self, position: int) -> int:
        """The earliest block that a token at this position sees in the sliding layers."""
        return max(0, position - self.window + 1) // self.block_size

    @property
    def most_window_blocks(self) -> int:
        """That one step of one sequence can see. They need not start where a block does."""
        return self.blocks_for(self.window - 1 + self.token_budget) + 1 if self.window else 0

    def pages_for(self, tokens: int) -> int:
        """The most that a sequence of this length ever holds."""
        blocks = self.blocks_for(tokens)
        return blocks + self.window_pages * min(blocks, self.most_window_blocks) + self.state_pages

    def longest_in(self, pages: int) -> int:
        """The length of the longest sequence that fits."""
        pages -= self.state_pages
        within_window = pages // (1 + self.window_pages)
        past_window = pages - self.window_pages * self.most_window_blocks
        return max(within_window, past_window, 0) * self.block_size
