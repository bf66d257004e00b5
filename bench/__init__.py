"""Times raggedshard against other ways to run mixed-size data. Run `python -m bench --help`."""
