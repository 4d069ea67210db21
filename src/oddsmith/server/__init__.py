"""The HTTP server: FastAPI on uvicorn, above `AsyncLLM`."""
