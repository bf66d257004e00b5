"""Times raggedshard against other ways to run mixed-size data. Run `python -m bench --help`."""

from pathlib import Path

# A study's command leaves out its folder: `python -m bench.scale` runs `studies/scale.py`.
__path__.append(str(Path(__file__).with_name("studies")))
