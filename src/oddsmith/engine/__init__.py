"""The core with its scheduler, caches and speculation; the driver; and the engine process."""
