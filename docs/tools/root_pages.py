"""MkDocs hooks that bring the README, the changelog and the notebooks into the site.

They lie outside docs/, and their links are written for the repository. In the site, all are in one folder.
"""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]


def on_files(files, config):
    sources = {"index.md": ROOT / "README.md", "CHANGELOG.md": ROOT / "CHANGELOG.md"}
    sources |= {f"notebooks/{path.name}": path for path in ROOT.glob("notebooks/*.ipynb")}
    for name, path in sources.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, page, config, files):
    if "/" in page.file.src_uri:
        return markdown
    return markdown.replace("](docs/", "](").replace("](../", "](")
