"""MkDocs hooks that add the README, the changelog and the experiments' results to the site.

Those live outside `docs/`. Links are written for a reader of the repository, so that they work
there too, and are turned into the site's paths here.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parent.parent
# The place in the site of each file or folder of the repository that is outside `docs/`.
_PLACES = {
    "README.md": "overview.md",
    "CHANGELOG.md": "changelog.md",
    "BUILD_NOTES.md": "build-notes.md",
    "experiments/results/": "measurements/",
    "docs/": "",
}


def on_files(files: Files, config: Any) -> Files:
    outside = [*_ROOT.glob("*.md"), *_ROOT.glob("experiments/results/*.*")]
    for path in outside:
        place = _in_site(path.relative_to(_ROOT).as_posix())
        files.append(File.generated(config, place, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    folder = Path(page.file.abs_src_path).parent.relative_to(_ROOT).as_posix()

    def moved(link: re.Match[str]) -> str:
        target = _in_site(posixpath.normpath(posixpath.join(folder, link[1])))
        return f"]({posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or '.')}"

    return re.sub(r"\]\(([^)#:]+)(?=[)#])", moved, markdown)


def _in_site(path: str) -> str:
    for start, place in _PLACES.items():
        if path.startswith(start):
            return place + path.removeprefix(start)
    return path  # the strict build reports it
