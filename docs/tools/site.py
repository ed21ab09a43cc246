"""A MkDocs hook that lays the site out as the repository is, so that one link works in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
SOURCES = ["README.md", "CHANGELOG.md", "docs/*.*", "models/*.*", "inference/*.*", "notebooks/*.*"]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Keep the theme's files, and take the pages from the root in place of `docs_dir`."""
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = sorted(path.relative_to(ROOT) for pattern in SOURCES for path in ROOT.glob(pattern))
    ours = [
        File(str(path), str(ROOT), config.site_dir, config.use_directory_urls) for path in paths
    ]
    return Files([*of_theme, *ours])
