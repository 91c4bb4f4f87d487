"""What `make docs` does not check of the site."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def pages_in(navigation):
    for entry in navigation:
        if isinstance(entry, str):
            yield entry
        else:
            for section in entry.values():
                yield from pages_in(section)


def test_the_navigation_lists_each_page_once():
    settings = tomllib.loads((ROOT / "zensical.toml").read_text(encoding="utf-8"))
    pages = [path.relative_to(ROOT / "docs").as_posix() for path in (ROOT / "docs").rglob("*.md")]
    assert sorted(pages_in(settings["project"]["nav"])) == sorted(pages)
