"""Questions about given text: its likelihood, and how far two models disagree on it."""
