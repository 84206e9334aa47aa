"""An MkDocs hook that adds the repository's top pages to the site, where they lie beside the pages of docs/."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
TOP_PAGES = ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name in TOP_PAGES:
        files.append(File.generated(config, name, content=(ROOT / name).read_text("utf-8")))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Links are written to work in the repository, so those into and out of docs/ lose that step."""
    step = "docs/" if page.file.src_uri in TOP_PAGES else "../"
    return re.sub(rf"\]\({re.escape(step)}", "](", markdown)
