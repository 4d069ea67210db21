"""The HTTP server: FastAPI on uvicorn, above an engine process."""
