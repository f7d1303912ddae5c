"""The edge client, and what it says to the server."""
