"""The baselines-fit command, one module per subcommand."""
