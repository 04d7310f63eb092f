"""The subcommands of dflash-workflow."""
