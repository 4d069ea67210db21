"""The operations that the decoder is written in, and the backends that supply them."""
