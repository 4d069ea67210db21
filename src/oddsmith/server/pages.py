"""The playground's files. They say nothing of the model, so they need no key."""

from importlib import resources

from fastapi import FastAPI, Response

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": file
    for file in (resources.files("oddsmith.server") / "playground").iterdir()
    if file.name.rpartition(".")[2] in _TYPES
}


def add_playground(app: FastAPI) -> None:
    def serve(path: str, content: bytes, kind: str) -> None:
        @app.get(path, include_in_schema=False)
        async def page() -> Response:
            return Response(content, headers=_HEADERS, media_type=kind)

    for path, file in FILES.items():
        serve(path, file.read_bytes(), _TYPES[file.name.rpartition(".")[2]])
