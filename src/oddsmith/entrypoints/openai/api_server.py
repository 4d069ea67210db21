"""`python -m oddsmith.entrypoints.openai.api_server --model MODEL` is `oddsmith serve MODEL`."""

import sys

from oddsmith.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    main()
