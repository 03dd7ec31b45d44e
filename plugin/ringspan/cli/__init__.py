"""The subcommands of `ringspan`. `arguments` parses a command line, and only then is its `main(args)` imported."""
