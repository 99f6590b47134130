"""The server of the review page. The page itself is in ``static/``, and needs no build step."""
