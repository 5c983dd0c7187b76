"""What the `mithril` commands do, apart from arguments and printing. No typer and no rich."""
