"""The foveiq command: each subcommand parses, calls one function and prints."""
